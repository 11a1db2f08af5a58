from collections.abc import Iterator

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_window
from mcore_bridge.architecture.rope import rope_table
from mcore_bridge.mapping.rules import Rule


class Phi3(Family):
    model_type = "phi3"
    model_class = "Phi3ForCausalLM"
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    partial_rope = True

    def read(self, config: Config) -> Architecture:
        for key in ("rope_type", "type"):  # Here even "yarn" means longrope.
            rope_table(config).require(key, "default")
        arch = super().read(config)
        return with_window(arch, config, range(arch.layers))

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.attention(layer, qkv=blocks.fused_qkv(layer, "self_attn.qkv_proj"))

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, linears=blocks.fused_gate_up(layer))

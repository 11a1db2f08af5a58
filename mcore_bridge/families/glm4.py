from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Norms
from mcore_bridge.architecture.family import Family
from mcore_bridge.mapping.rules import Rule


class Glm4(Family):
    model_type = "glm4"
    model_class = "Glm4ForCausalLM"
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5,
    }
    stock = False
    partial_rope = True

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        rope = replace(arch.rope, interleaved=True)
        return replace(arch, rope=rope, qkv_bias=config.flag("attention_bias", True), norms=Norms(after=True))

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.mlp(layer, linears=blocks.fused_gate_up(layer))
        yield from blocks.norms_after(layer, "post_self_attn_layernorm", "post_mlp_layernorm")

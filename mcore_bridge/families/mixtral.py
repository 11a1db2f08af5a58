from collections.abc import Iterator
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_experts, with_window, write_experts
from mcore_bridge.mapping.rules import Rule


class Mixtral(Family):
    model_type = "mixtral"
    model_class = "MixtralForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases = {r"\.mlp\.gate\.": ".block_sparse_moe.gate."}

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        arch = with_window(arch, config, range(arch.layers))
        return with_experts(arch, config, "intermediate_size", range(arch.layers))

    def write(self, arch: Architecture) -> dict[str, Any]:
        experts = write_experts(arch, "num_local_experts", "intermediate_size")
        return super().write(arch) | experts | {"sliding_window": arch.window and arch.window.size}

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "block_sparse_moe.gate")
        yield from blocks.separate_experts(layer, "block_sparse_moe.experts", ("w1", "w3", "w2"))

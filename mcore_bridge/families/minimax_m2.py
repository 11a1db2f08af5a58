from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Norms, Routing
from mcore_bridge.architecture.family import Family, with_experts, with_moe, write_experts
from mcore_bridge.mapping.rules import Rule


class MiniMaxM2(Family):
    model_type = "minimax_m2"
    model_class = "MiniMaxM2ForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    stock = False
    partial_rope = True
    aliases = {r"\.mlp\.(gate\.|e_score)": r".block_sparse_moe.\1"}

    def read(self, config: Config) -> Architecture:
        if config.get("rotary_dim"):
            fraction = config.count("rotary_dim") / config.count("head_dim")
            config = config.with_defaults({"partial_rotary_factor": fraction})
        arch = replace(super().read(config), qk_norm=True, norms=Norms(qk_across_heads=True))
        arch = with_experts(arch, config, "intermediate_size", range(arch.layers))
        return with_moe(arch, routing=Routing(sigmoid=True, balancing_bias=True))

    def write(self, arch: Architecture) -> dict[str, Any]:
        own = {"rotary_dim": int(arch.head_dim * arch.rope.fraction)}
        return super().write(arch) | write_experts(arch, "num_local_experts", "intermediate_size") | own

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(
            layer, "block_sparse_moe.gate", balancing_bias="block_sparse_moe.e_score_correction_bias"
        )
        yield from blocks.separate_experts(layer, "block_sparse_moe.experts", ("w1", "w3", "w2"))

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SharedExpert
from mcore_bridge.architecture.family import (
    Family,
    sliding_layers,
    sparse_layers,
    with_experts,
    with_moe,
    with_window,
    write_experts,
)
from mcore_bridge.mapping.rules import Rule


class Qwen2Moe(Family):
    model_type = "qwen2_moe"
    model_class = "Qwen2MoeForCausalLM"
    defaults = {
        "num_key_value_heads": 16,
        "max_position_embeddings": 32768,
        "intermediate_size": 5632,
        "sliding_window": 4096,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    }

    def read(self, config: Config) -> Architecture:
        arch = replace(super().read(config), qkv_bias=config.flag("qkv_bias", True))
        if config.flag("use_sliding_window"):
            lower_layers = range(0, min(arch.layers, config.count("max_window_layers", 28, minimum=0)), 2)
            arch = with_window(arch, config, sliding_layers(arch, config, lower_layers))
        return with_gated_shared_expert(arch, config, sparse_layers(arch, config), config.flag("norm_topk_prob"))

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | write_gated_shared_expert(arch) | {"qkv_bias": arch.qkv_bias}

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate")
        yield from blocks.separate_experts(layer, "mlp.experts")
        yield from blocks.shared_expert(layer, "mlp.shared_expert")


def with_gated_shared_expert(arch: Architecture, config: Config, layers: list[int], normalize: bool) -> Architecture:
    arch = with_experts(arch, config, "moe_intermediate_size", layers, normalize)
    return with_moe(arch, shared=SharedExpert(config.count("shared_expert_intermediate_size"), gated=True))


def write_gated_shared_expert(arch: Architecture) -> dict[str, Any]:
    shared = arch.moe and arch.moe.shared
    return {
        **write_experts(arch, "num_experts", "moe_intermediate_size"),
        "shared_expert_intermediate_size": shared and shared.ffn_size,
        "norm_topk_prob": arch.moe is not None and arch.moe.normalize_top_k,
        "mlp_only_layers": [layer for layer in range(arch.layers) if not arch.has_experts(layer)],
    }

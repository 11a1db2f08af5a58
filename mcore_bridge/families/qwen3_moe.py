from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import (
    Family,
    sparse_layers,
    with_attention_bias,
    with_experts,
    with_window,
    write_experts,
)


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    model_class = "Qwen3MoeForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    }

    def read(self, config: Config) -> Architecture:
        arch = replace(with_attention_bias(super().read(config), config), qk_norm=True)
        if config.flag("use_sliding_window"):
            arch = with_window(arch, config, range(arch.layers))
        sparse = sparse_layers(arch, config)
        return with_experts(arch, config, "moe_intermediate_size", sparse, config.flag("norm_topk_prob"))

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return older_count_of_experts(settings)

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | {
            **write_experts(arch, "num_experts", "moe_intermediate_size"),
            "norm_topk_prob": arch.moe is not None and arch.moe.normalize_top_k,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [layer for layer in range(arch.layers) if not arch.has_experts(layer)],
            "attention_bias": arch.qkv_bias,
            "use_sliding_window": arch.window is not None,
            "sliding_window": arch.window and arch.window.size,
        }


def older_count_of_experts(settings: Mapping[str, Any]) -> dict[str, Any]:
    count = settings.get("num_local_experts")
    return {"num_experts": settings.get("num_experts") or count} if count else {}

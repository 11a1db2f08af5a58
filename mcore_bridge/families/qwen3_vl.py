from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Tower
from mcore_bridge.architecture.encoders import qwen3_tower
from mcore_bridge.architecture.family import Family, sparse_layers, with_attention_bias, with_experts
from mcore_bridge.architecture.rope import Rope, read_text_rope
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.families.qwen3 import Qwen3
from mcore_bridge.families.qwen3_moe import Qwen3Moe, older_count_of_experts
from mcore_bridge.mapping.rules import Rule


class Qwen3VL(VisionFamily):
    model_type = "qwen3_vl"
    model_class = "Qwen3VLForConditionalGeneration"
    defaults = {"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5}
    decoders: ClassVar[tuple[type[Family], ...]] = (Qwen3,)

    def read(self, config: Config) -> Architecture:
        return replace(with_attention_bias(super().read(config), config), qk_norm=True)

    def read_rope(self, config: Config) -> Rope:
        return read_text_rope(config)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        return qwen3_tower(config, text, arch, taps=[8, 16, 24], sections=[24, 20, 20])


class Qwen3VLMoe(Qwen3VL):
    model_type = "qwen3_vl_moe"
    model_class = "Qwen3VLMoeForConditionalGeneration"
    defaults = {
        "num_key_value_heads": 16,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
    }
    decoders = (Qwen3Moe,)
    transposed_experts = True

    def read(self, config: Config) -> Architecture:
        config.require("norm_topk_prob", True)
        arch = super().read(config)
        return with_experts(arch, config, "moe_intermediate_size", sparse_layers(arch, config))

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate")
        transposed = not _has_square_experts(layer.arch)
        yield from blocks.fused_experts(
            layer, "mlp.experts.gate_up_proj", "mlp.experts.down_proj", transposed=transposed
        )

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return older_count_of_experts(settings)

    def output_warnings(self, arch: Architecture) -> list[str]:
        if not _has_square_experts(arch):
            return []
        return [
            "One of the experts' two matrices is square, and transformers 4 and 5 take its axes in opposite orders. "
            "The experts are written for transformers 5, as [experts, outputs, inputs]. transformers 4 cannot load "
            "them, nor can a server that expects the published order."
        ]


def _has_square_experts(arch: Architecture) -> bool:
    """Whether the stacked experts are square.

    transformers 5 turns a stack round only if its shape is not the one that it wants, so never a square one.
    """
    return arch.moe is not None and arch.hidden_size in (arch.moe.ffn_size, 2 * arch.moe.ffn_size)

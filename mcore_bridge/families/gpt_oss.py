from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Scores
from mcore_bridge.architecture.family import (
    Family,
    layer_types,
    sliding_layers,
    swiglu_limit,
    with_attention_bias,
    with_experts,
    with_moe,
    with_window,
    write_experts,
)
from mcore_bridge.mapping.rules import Rule

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    model_type = "gpt_oss"
    model_class = "GptOssForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }

    def read(self, config: Config) -> Architecture:
        config.require("swiglu_alpha", 1.702)  # quick_gelu's
        activation = Activation("quick_gelu", limit=swiglu_limit(config, 7.0), offset=1.0)
        arch = with_attention_bias(super().read(config), config)
        arch = replace(arch, activation=activation, scores=Scores(sinks=True))
        arch = with_window(arch, config, sliding_layers(arch, config, range(0, arch.layers, 2)))
        return with_moe(with_experts(arch, config, "intermediate_size", range(arch.layers)), biased=True)

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | {
            **write_experts(arch, "num_local_experts", "intermediate_size"),
            "attention_bias": arch.qkv_bias,
            "swiglu_limit": arch.activation.limit,
            "sliding_window": arch.window and arch.window.size,
            "layer_types": layer_types(arch),
        }

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.router")
        yield from blocks.fused_experts(
            layer, "mlp.experts.gate_up_proj", "mlp.experts.down_proj", transposed=True, interleaved=True
        )

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Multipliers, Norms, Scores
from mcore_bridge.architecture.family import (
    Family,
    layer_types,
    sliding_layers,
    with_attention_bias,
    with_window,
    with_window_rope,
)
from mcore_bridge.architecture.rope import Rope, read_rope_of, write_rope
from mcore_bridge.mapping.rules import Rule

_SHARED = {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}


class Gemma2(Family):
    model_type = "gemma2"
    model_class = "Gemma2ForCausalLM"
    defaults = {
        **_SHARED,
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    stock = False

    def read(self, config: Config) -> Architecture:
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("use_bidirectional_attention", False)
        arch = with_attention_bias(super().read(config.without("hidden_act")), config)
        arch = replace(
            arch,
            activation=Activation("gelu_tanh"),
            norms=Norms(zero_centered=True, after=True),
            softmax_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            scores=Scores(cap=config.optional_number("attn_logit_softcapping")),
            multipliers=Multipliers(
                arch.hidden_size**0.5, logits_cap=config.optional_number("final_logit_softcapping")
            ),
        )
        period = self.full_attention_period(config)
        sliding = [layer for layer in range(arch.layers) if (layer + 1) % period]
        return with_window(arch, config, sliding_layers(arch, config, sliding))

    def full_attention_period(self, config: Config) -> int:
        return 2

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.mlp(layer, norm="pre_feedforward_layernorm")
        yield from blocks.norms_after(layer, "post_attention_layernorm", "post_feedforward_layernorm")


class Gemma3Text(Gemma2):
    model_type = "gemma3_text"
    model_class = "Gemma3ForCausalLM"
    defaults = {**_SHARED, "max_position_embeddings": 131072, "rope_theta": 1e6}

    def read(self, config: Config) -> Architecture:
        config.require("attn_logit_softcapping")  # transformers would not apply it.
        local = read_rope_of("sliding_attention", config, config.number("rope_local_base_freq", 10000.0))
        return with_window_rope(replace(super().read(config), qk_norm=True), config, local)

    def read_rope(self, config: Config) -> Rope:
        return read_rope_of("full_attention", config, config.number("rope_theta"))

    def write(self, arch: Architecture) -> dict[str, Any]:
        config = super().write(arch)
        del config["hidden_act"]
        theta = (arch.window and arch.window.rope_theta) or arch.rope.theta
        local = write_rope(Rope(theta))["rope_parameters"]
        scalar = (arch.softmax_scale or arch.head_dim**-0.5) ** -2
        return config | {
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": arch.qkv_bias,
            "query_pre_attn_scalar": round(scalar) if math.isclose(scalar, round(scalar)) else scalar,
            "sliding_window": arch.window.size if arch.window else arch.max_positions,
            "layer_types": layer_types(arch),
            "rope_local_base_freq": theta,
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        }

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        local = (settings.get("rope_parameters") or {}).get("sliding_attention") or {}
        return {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}

    def full_attention_period(self, config: Config) -> int:
        return config.count("sliding_window_pattern", 6)

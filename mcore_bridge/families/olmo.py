from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Norms
from mcore_bridge.architecture.family import (
    Family,
    sliding_layers,
    with_attention_bias,
    with_experts,
    with_window,
    with_window_rope,
    write_experts,
)
from mcore_bridge.architecture.rope import Rope, read_rope_of
from mcore_bridge.mapping.rules import Rule


class Olmoe(Family):
    model_type = "olmoe"
    model_class = "OlmoeForCausalLM"
    defaults = {
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.01,
    }
    stock = False

    def read(self, config: Config) -> Architecture:
        config.require("clip_qkv")
        arch = with_attention_bias(super().read(config), config)
        arch = replace(arch, qk_norm=True, norms=Norms(qk_across_heads=True))
        return with_experts(arch, config, "intermediate_size", range(arch.layers), config.flag("norm_topk_prob"))

    def write(self, arch: Architecture) -> dict[str, Any]:
        own = {"attention_bias": arch.qkv_bias, "norm_topk_prob": arch.moe is not None and arch.moe.normalize_top_k}
        return super().write(arch) | write_experts(arch, "num_experts", "intermediate_size") | own


class Olmo2(Family):
    model_type = "olmo2"
    model_class = "Olmo2ForCausalLM"
    defaults = {"rms_norm_eps": 1e-5}
    stock = False

    def read(self, config: Config) -> Architecture:
        arch = with_attention_bias(super().read(config), config)
        return replace(arch, qk_norm=True, norms=Norms(before=False, after=True, qk_across_heads=True))

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.mlp(layer)
        yield from blocks.norms_after(layer, "post_attention_layernorm", "post_feedforward_layernorm")


class Olmo3(Olmo2):
    model_type = "olmo3"
    model_class = "Olmo3ForCausalLM"
    defaults = {**Olmo2.defaults, "rope_theta": 500000.0, "sliding_window": 4096}

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        three_of_four = [layer for layer in range(arch.layers) if (layer + 1) % 4]
        arch = with_window(arch, config, sliding_layers(arch, config, three_of_four))
        # transformers gives a top-level rope_theta to full attention alone.
        return with_window_rope(arch, config, read_rope_of("sliding_attention", config, self.defaults["rope_theta"]))

    def read_rope(self, config: Config) -> Rope:
        return read_rope_of("full_attention", config, config.number("rope_theta"))

from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Multipliers
from mcore_bridge.architecture.family import Family, with_attention_bias
from mcore_bridge.architecture.mamba import MambaBesideAttention, read_prefixed_sizes
from mcore_bridge.mapping.rules import Rule


class FalconH1(Family):
    """Each layer adds a Mamba mixer's output to that of attention."""

    model_type = "falcon_h1"
    model_class = "FalconH1ForCausalLM"
    megatron_model = "hybrid"
    stock = False
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192, "mamba_d_ssm": 1024}

    def read(self, config: Config) -> Architecture:
        arch = with_attention_bias(super().read(config), config)
        config.insist("projectors_bias", False)
        if normed := config.flag("mamba_rms_norm"):
            config.with_defaults({"mamba_norm_before_gate": True}).require("mamba_norm_before_gate", False)
        embedding, logits = _multipliers(config, "embedding", "lm_head")
        if not logits:
            config.refuse("lm_head_multiplier")
        channels = config.count("mamba_d_ssm", config.count("mamba_expand", 2) * arch.hidden_size)
        mamba = MambaBesideAttention(
            tuple(range(arch.layers)),
            **read_prefixed_sizes(config, channels),
            mixer_multipliers=_multipliers(config, "ssm_in", "ssm_out"),
            part_multipliers=_listed(config, "ssm_multipliers", 5),
            attention_multipliers=_multipliers(config, "attention_in", "key", "attention_out"),
            mlp_multipliers=_listed(config, "mlp_multipliers", 2),
            normed=normed,
        )
        scales = Multipliers(embedding=embedding, logits_divisor=1 / logits)
        return replace(arch, mlp_bias=config.flag("mlp_bias"), multipliers=scales).with_blocks(mamba)

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        """The norm before it is the mixer's too, and so is no part of its first linear layer."""
        return (rule for rule in blocks.attention(layer) if ".layer_norm_" not in rule.key)

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, "feed_forward", "pre_ff_layernorm")

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, "model.final_layernorm")


def _multipliers(config: Config, *names: str) -> tuple[float, ...]:
    return tuple(config.number(f"{name}_multiplier", 1.0) for name in names)


def _listed(config: Config, key: str, count: int) -> tuple[float, ...]:
    if len(values := config.items(key) or [1.0] * count) != count:
        config.refuse(key, f"It must have {count} entries.")
    return tuple(config.holding({key: value}).number(key) for value in values)

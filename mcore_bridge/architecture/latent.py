"""Multi-head latent attention: its settings in a config, and its block."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, LatentAttention
from mcore_bridge.architecture.rope import YarnScaling, defer_scaling, rope_table, type_key
from mcore_bridge.mapping.rules import Rule


def with_latent_attention(arch: Architecture, config: Config) -> Architecture:
    config.insist("attention_bias", False)
    config.require("rope_interleave", True)
    scaling, table = arch.rope.scaling, rope_table(config)
    if isinstance(scaling, YarnScaling):
        table.require("truncate", True)
        # It also scales the scores, so it cannot be traded against the attention factor.
        table.require("mscale_all_dim", scaling.mscale_all_dim)
    elif scaling:
        defer_scaling(table, config, table.get(type_key(table)), "Latent attention takes only yarn.")
    latent = LatentAttention(
        q_rank=config.count("q_lora_rank") if config.get("q_lora_rank") else None,
        kv_rank=config.count("kv_lora_rank"),
        plain_dim=config.count("qk_nope_head_dim"),
        rope_dim=config.count("qk_rope_head_dim"),
    )
    return replace(arch, latent=latent, kv_heads=arch.heads, head_dim=config.count("v_head_dim"))


def write_latent_attention(arch: Architecture) -> dict[str, Any]:
    if arch.latent is None:
        return {}
    return {
        "q_lora_rank": arch.latent.q_rank,
        "kv_lora_rank": arch.latent.kv_rank,
        "qk_nope_head_dim": arch.latent.plain_dim,
        "qk_rope_head_dim": arch.latent.rope_dim,
        "head_dim": arch.latent.rope_dim,
        "v_head_dim": arch.head_dim,
    }


def latent_attention(layer: Scope, name: str = "self_attn", norm: str = "input_layernorm") -> Iterator[Rule]:
    """The rules for latent attention.

    Megatron separates the rope's even and odd channels as it runs, so no row moves.
    """
    arch, latent, hidden = layer.arch, layer.arch.latent, layer.arch.hidden_size
    assert latent is not None

    def projection(module: str, theirs: str, outputs: int, inputs: int, axis: int = 0) -> Rule:
        weight = layer.tensor(f"{name}.{theirs}.weight", outputs, inputs)
        return layer.rule(f"self_attention.{module}.weight", weight, tp_axis=axis)

    def latent_norm(part: str, size: int) -> Iterator[Rule]:
        fused, apart = f"self_attention.linear_{part}_up_proj.layer_norm_", f"self_attention.{part}_layernorm."
        if any(block.reads_latents for block in arch.blocks):
            return layer.norm(apart, f"{name}.{part}_a_layernorm", size)
        return layer.norm(fused, f"{name}.{part}_a_layernorm", size, local=apart)

    yield from layer.norm("input_layernorm.", norm)
    queries = arch.heads * (latent.plain_dim + latent.rope_dim)
    if latent.q_rank:
        yield projection("linear_q_down_proj", "q_a_proj", latent.q_rank, hidden)
        yield from latent_norm("q", latent.q_rank)
        yield projection("linear_q_up_proj", "q_b_proj", queries, latent.q_rank)
    else:
        yield projection("linear_q_proj", "q_proj", queries, hidden)
    yield projection("linear_kv_down_proj", "kv_a_proj_with_mqa", latent.kv_rank + latent.rope_dim, hidden)
    yield from latent_norm("kv", latent.kv_rank)
    yield projection("linear_kv_up_proj", "kv_b_proj", arch.heads * (latent.plain_dim + arch.head_dim), latent.kv_rank)
    yield projection("linear_proj", "o_proj", hidden, arch.heads * arch.head_dim, axis=1)

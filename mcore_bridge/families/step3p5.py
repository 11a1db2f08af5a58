from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Norms, Routing, SharedExpert
from mcore_bridge.architecture.family import (
    Family,
    listed_sparse_layers,
    sliding_layers,
    with_experts,
    with_layers_own_sizes,
    with_moe,
    with_window,
)
from mcore_bridge.architecture.layers import MTP
from mcore_bridge.architecture.mlps import Limits
from mcore_bridge.architecture.projections import HeadGates
from mcore_bridge.architecture.rope import Rope, read_rope_of
from mcore_bridge.mapping.rules import Rule

_BY_LAYER = (
    "layer_types",
    "mlp_layer_types",
    "swiglu_limits",
    "swiglu_limits_shared",
    "rope_theta",
    "partial_rotary_factors",
)
_SWITCHES = {
    "use_qk_norm": True,
    "use_head_wise_attn_gate": True,
    "use_moe_router_bias": True,
    "norm_expert_weight": True,
}
_SWITCHES |= {"zero_centered": True, "sink": False, "mlp_bias": False, "attention_bias": False}


class Step3p5(Family):
    model_type = "step3p5"
    model_class = "Step3p5ForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "n_routed_experts": 288,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1280,
        "share_expert_dim": 1280,
    }
    synonyms = {
        "num_attention_groups": "num_key_value_heads",
        "moe_num_experts": "n_routed_experts",
        "moe_top_k": "num_experts_per_tok",
        "share_expert_dims": "share_expert_dim",
    }
    stock = False
    older_rope = False
    runs_inside = "step3p7"
    experts_as_stored = True
    aliases = {
        r"\.mlp\.gate\.e_score_correction_bias": ".moe.router_bias",
        r"\.mlp\.gate\.": ".moe.gate.",
        r"\.mlp\.shared_experts\.": ".share_expert.",
        r"\.mlp\.experts\.(?=(gate_up|down)_proj$)": ".moe.experts.",
    }
    expert_module = (r"\.moe\.(gate|up|down)_proj\b.*", ".moe.experts")
    mtp = replace(
        mtp.WITHOUT_COPIES,
        final_norm="model.layers.{after}.transformer.shared_head.norm",
        head="model.layers.{after}.transformer.shared_head.output",
    )

    def read(self, config: Config) -> Architecture:
        for key, value in _SWITCHES.items():
            config.insist(key, value)
        config.insist("gating", True, "per-head")
        config.require("moe_router_activation", "sigmoid")
        every = range(config.count("num_hidden_layers"))
        # These lists go on through the layers for multi-token prediction.
        config = config.overridden(
            **{key: config.items(key)[: len(every)] for key in _BY_LAYER if isinstance(config.get(key), list)}
        )
        arch = super().read(config.without("per_layer_config"))
        scale = config.number("query_pre_attn_scalar", arch.head_dim) ** -0.5
        arch = replace(arch, qk_norm=True, norms=Norms(zero_centered=True), softmax_scale=scale)
        sliding, other = sliding_layers(arch, config, []), config.section("attention_other_setting")
        heads = config.count("num_sliding_attention_heads", other.count("num_attention_heads", arch.heads))
        arch = with_layers_own_sizes(
            with_window(arch, config, sliding), config, {n: {"num_attention_heads": heads} for n in sliding}
        )
        arch = arch.with_unlike(sliding, rope=_rope_of("sliding_attention", config))
        arch = with_experts(
            arch, config.without("num_local_experts"), "moe_intermediate_size", _sparse_layers(arch, config)
        )
        routing = Routing(sigmoid=True, balancing_bias=True, scale=config.number("moe_router_scaling_factor", 1.0))
        arch = with_moe(arch, routing=routing, shared=SharedExpert(config.count("share_expert_dim")))
        routed, others = (config.numbers(key, arch.layers, 0.0) for key in ("swiglu_limits", "swiglu_limits_shared"))
        limited = tuple(n for n in every if routed[n] or others[n])
        return arch.with_blocks(
            HeadGates((*every, MTP)), Limits(limited, *(tuple(own[n] for n in limited) for own in (routed, others)))
        )

    def read_rope(self, config: Config) -> Rope:
        return _rope_of("full_attention", config)

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        kinds = {*map(str, config.items("layer_types")[arch.layers :] or config.items("mtp_layer_types"))}
        if len(kinds) > 1 or any(
            any(config.items(key)[arch.layers :]) for key in ("swiglu_limits", "swiglu_limits_shared")
        ):
            config.defer("layer_types", "The layers for multi-token prediction must be alike, and have no limits.")
        like = arch.window.layers[0] if arch.window and "sliding_attention" in kinds else None
        return mtp.with_mtp_like(arch, like, config.count("intermediate_size")).with_blocks(mtp.OwnHeads((MTP,)))

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "moe.gate", balancing_bias="moe.router_bias")
        yield from blocks.stacked_experts(layer, "moe")
        yield from blocks.shared_expert(layer, "share_expert")


def _rope_of(kind: str, config: Config) -> Rope:
    count, kinds = config.count("num_hidden_layers"), config.items("layer_types")
    if config.section("rope_parameters").get(kind):
        return read_rope_of(kind, config.without("rope_scaling").overridden(rope_theta=10000.0), 10000.0, partial=True)
    layers, own = [n for n, listed in enumerate(kinds) if listed == kind] or [0], {}
    for key, setting in (("rope_theta", "rope_theta"), ("partial_rotary_factors", "partial_rotary_factor")):
        values = config.numbers(key, count, 1.0)
        if len({values[n] for n in layers if n < count}) > 1:
            config.defer(key, "Layers with one kind of attention must have one rope.")
        own[setting] = values[layers[0]]
    config.require("yarn_only_types", ["full_attention"])
    return read_rope_of(kind, config.without("rope_parameters").overridden(**own), own["rope_theta"], partial=True)


def _sparse_layers(arch: Architecture, config: Config) -> list[int]:
    if (listed := listed_sparse_layers(arch, config)) is not None:
        return listed
    if (named := config.get("moe_layers_enum")) is not None:
        numbers = (
            [number.strip() for number in named.split(",")]
            if isinstance(named, str)
            else map(str, config.items("moe_layers_enum"))
        )
        return sorted({int(number) for number in numbers if number.isdecimal()} & {*range(arch.layers)})
    marks = config.items("moe_layer_freq")[: arch.layers]
    return [n for n, mark in enumerate(marks) if mark] if marks else list(range(3, arch.layers))

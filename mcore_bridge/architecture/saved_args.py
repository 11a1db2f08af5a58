"""The architecture that a Megatron checkpoint's saved args describe."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.counts import require_modest
from mcore_bridge.architecture.definition import (
    Activation,
    Architecture,
    DeltaNet,
    ExpertGroups,
    LatentAttention,
    Moe,
    Multipliers,
    Norms,
    Routing,
    Scores,
    SharedExpert,
    SlidingWindow,
)
from mcore_bridge.architecture.hybrid import with_layers_joined
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.architecture.mtp import count_in_megatron
from mcore_bridge.architecture.rope import LinearScaling, Llama3Scaling, Rope, Scaling, YarnScaling, read_scaling
from mcore_bridge.errors import BridgeError

ASK_FOR_MODEL = "Pass --model with the Hugging Face model that this one was trained from."

# Ours among the args, for what no argument says. Megatron-Bridge tells it by the classes that it names.
MODEL_TYPE = "mcore_bridge_model_type"  # the family whose modules the run used
OWN_MODULES = "mcore_bridge_own_modules"  # the name of modules, or of a computation, for which no config is rebuilt
IMPLIED = "mcore_bridge_implied"  # what those modules compute, and no other argument tells
WINDOW_THETA = "mcore_bridge_window_theta"  # the rope base of the layers with a window
Implied = Literal["norms_after", "qk_across_heads", "scaled_embedding", "gated_gelu"]

# Arguments that change the computation, and their plain values. Another must be the config's too.
_EXPRESSIBLE: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "swiglu": (True,),
    "position_embedding_type": ("rope", "yarn"),
    "rotary_percent": (1.0,),
    "softmax_type": ("vanilla",),
    "moe_router_score_function": ("softmax", "sigmoid"),
    **dict.fromkeys(
        (
            "activation_func_clamp_value",
            "activation_func_tanh_clamp_scale",
            "apply_layernorm_1p",
            "apply_residual_connection_post_layernorm",
            "attention_output_gate",
            "attn_logit_softcapping",
            "experimental_attention_variant",
            "glu_linear_offset",
            "layernorm_zero_centered_gamma",
            "moe_apply_probs_on_input",
            "moe_num_hash_layers",
            "moe_shortcut_connection",
            "mtp_use_repeated_layer",
            "qk_l2_norm",
            "quick_geglu",
            "rotary_interleaved",
            "squared_relu",
            "use_mup",
        ),
        (False,),
    ),
}
# Those of them from which a config can be rebuilt.
_REBUILT = (
    *("swiglu", "quick_geglu", "activation_func_clamp_value", "glu_linear_offset", "softmax_type", "rotary_percent"),
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "attention_output_gate", "experimental_attention_variant"),
)
_DELTA_NET = ("gated_delta_net", "gdn")  # its older and its newer name
_OFF_IF_NONE = (
    *("window_size", "window_attn_skip_freq", "rotary_seq_len_interpolation_factor", "softmax_scale", "no_rope_freq"),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"),
)
# What the tensors themselves settle.
_SEEN = ("tied_embeddings", "vocab_size", "qkv_bias", "attention_output_bias", "mlp_bias", "qk_norm", "mtp_layers")


def describes_model(args: Mapping[str, Any]) -> bool:
    """Whether saved args state an architecture.

    Megatron-LM's args hold the architecture. Those of ms-swift 4 hold only the training's settings.
    """
    return all(args.get(key) is not None for key in ("num_layers", "hidden_size", "position_embedding_type"))


def _llama3_scaling(args: Config) -> Llama3Scaling:
    """Megatron fixes all but the factor. NeMo's config may set the others."""
    usual = Llama3Scaling(args.number("rope_scaling_factor", 8.0))
    return replace(
        usual,
        low_freq_factor=args.number("low_freq_factor", usual.low_freq_factor),
        high_freq_factor=args.number("high_freq_factor", usual.high_freq_factor),
        original_max_position_embeddings=args.count("old_context_len", usual.original_max_position_embeddings),
    )


def architecture_from_args(args: Mapping[str, Any], names: Collection[str], origin: str) -> Architecture:
    """The architecture that the args and the checkpoint's tensor names give. What these do not tell is an error."""
    if not describes_model(args):
        raise BridgeError(f"{origin} do not give num_layers, hidden_size and the rest of the model. {ASK_FOR_MODEL}")
    args = with_layers_joined(args, None, origin)
    seen = {
        "qk_layernorm": any(name.endswith("q_layernorm.weight") for name in names),
        "add_qkv_bias": any(name.endswith("linear_qkv.bias") for name in names),
        "add_bias_linear": any(name.endswith("linear_proj.bias") for name in names),
        "mtp_num_layers": count_in_megatron(names),
    }
    if modules := args.get(OWN_MODULES):
        raise BridgeError(f"{origin} describe a model with {modules}, for which no config is rebuilt. {ASK_FOR_MODEL}")
    implied = args.get(IMPLIED) or ()
    plain = {key: values for key, values in _EXPRESSIBLE.items() if key not in _REBUILT} | {
        "swiglu": (True, False) if "gated_gelu" in implied or args.get("quick_geglu") else (True,),
        "softmax_type": ("vanilla", "learnable"),
        "experimental_attention_variant": _DELTA_NET,
        "enable_gpt_oss": (False,),  # It sets a YaRN that the args do not show.
    }
    if args.get("position_embedding_type") == "yarn":  # Stock Megatron then ignores it, and our model does not.
        plain["rotary_percent"] = (1.0,)
    for key, values in plain.items():
        if args.get(key) not in (None, *values):
            raise BridgeError(f"{origin} set {key} = {args[key]}, for which no config is rebuilt. {ASK_FOR_MODEL}")
    stated = Config({**args, **seen}, origin, ASK_FOR_MODEL)
    arch = _with_rarer_settings(_read(stated), stated)
    if arch.softmax_scale is not None and "scaled_embedding" not in implied:
        raise BridgeError(
            f"{origin} set softmax_scale = {arch.softmax_scale}, as a Granite model does. Megatron does not save "
            f"Granite's embedding_multiplier, residual_multiplier and logits_scaling. {ASK_FOR_MODEL}"
        )
    return _with_implied(arch, implied)


def _with_implied(arch: Architecture, implied: Collection[Implied]) -> Architecture:
    return replace(
        arch,
        norms=replace(arch.norms, after="norms_after" in implied, qk_across_heads="qk_across_heads" in implied),
        activation=Activation("gelu_tanh") if "gated_gelu" in implied else arch.activation,
        multipliers=Multipliers(arch.hidden_size**0.5) if "scaled_embedding" in implied else arch.multipliers,
    )


def _with_rarer_settings(arch: Architecture, args: Config) -> Architecture:
    """With what `_REBUILT` says, and with the biases where a model that has experts keeps them."""
    if arch.moe:
        biased = arch.mlp_bias
        arch = replace(arch, moe=replace(arch.moe, biased=biased), mlp_bias=biased and arch.ffn_size is not None)
    limit, offset = args.optional_number("activation_func_clamp_value"), args.number("glu_linear_offset", 0.0)
    return replace(
        arch,
        rope=replace(arch.rope, fraction=args.number("rotary_percent", 1.0)),
        activation=Activation("quick_gelu" if args.flag("quick_geglu") else "silu", limit=limit, offset=offset),
        scores=Scores(sinks=args.get("softmax_type") == "learnable", output_gate=args.flag("attention_output_gate")),
        norms=Norms(zero_centered=args.flag("apply_layernorm_1p") or args.flag("layernorm_zero_centered_gamma")),
    )


def architecture_as_trained(args: Mapping[str, Any], claimed: Architecture, origin: str) -> Architecture:
    """`claimed`, which a config gave, with each setting that the args state differently replaced."""
    if not describes_model(args):
        return claimed
    args = with_layers_joined(args, claimed, origin)
    _require_settings_of_blocks(args, claimed, origin)
    claimed_args = with_layers_joined(to_args(claimed), claimed, origin) | {
        WINDOW_THETA: claimed.window and claimed.window.rope_theta
    }
    stated = {key: value for key, value in args.items() if value is not None}
    if stated.get("experimental_attention_variant") in _DELTA_NET:
        stated["experimental_attention_variant"] = _DELTA_NET[0]
    if claimed.activation.limit and isinstance(limit := stated.get("activation_func_clamp_value"), int | float):
        claimed = replace(claimed, activation=replace(claimed.activation, limit=float(limit)))
        del stated["activation_func_clamp_value"]
    for key, plain in _EXPRESSIBLE.items():
        # The cap is not among our args, since the model that we build applies it by itself.
        vouched = claimed.scores.cap if key == "attn_logit_softcapping" else claimed_args.get(key)
        Config(stated, origin).require(key, *(plain if vouched in (None, *plain) else [vouched]))
    expected = _read(Config(claimed_args, origin))
    if stated.get("layernorm_epsilon"):
        claimed_args.pop("norm_epsilon")
    # A setting that is saved as None is off. One that is absent is unknown, and so as claimed.
    switched_off = {key: None for key in _OFF_IF_NONE if key in args}
    trained = _read(Config({**claimed_args, **switched_off, **stated}, origin))
    if trained.rope.scaling == expected.rope.scaling:
        rope = replace(claimed.rope, theta=trained.rope.theta, skipped_layers=trained.rope.skipped_layers)
    else:
        rope = replace(trained.rope, fraction=claimed.rope.fraction, interleaved=claimed.rope.interleaved)
    # Args cannot say all that a config can. So only where they differ from the config's own args do they count.
    changes = {name: value for name, (value, _) in trained.differences(expected).items() if name not in _SEEN}
    return replace(replace(claimed, **changes), rope=rope)


def _require_settings_of_blocks(args: Mapping[str, Any], claimed: Architecture, origin: str) -> None:
    """Other sizes or multipliers can leave a block's tensors with the same shapes."""
    for block in claimed.more_blocks:
        sizes = {key: size for key, size in block.megatron_args(claimed).items() if type(size) in (int, float)}
        for key, value in (sizes | block.provider_args(claimed)).items():
            if args.get(key) is not None and not _is_same(args[key], value):
                raise BridgeError(f"{origin} set {key} = {args[key]}, but the config gives {value}. {ASK_FOR_MODEL}")


def _is_same(stated: Any, value: Any) -> bool:
    if isinstance(value, list):
        return isinstance(stated, list | tuple) and len(stated) == len(value) and all(map(_is_same, stated, value))
    return isinstance(stated, int | float) and math.isclose(stated, value)


def _read(args: Config) -> Architecture:
    layers, hidden, heads = (args.count(key) for key in ("num_layers", "hidden_size", "num_attention_heads"))
    norm_eps = args.number("layernorm_epsilon" if args.get("layernorm_epsilon") else "norm_epsilon")
    latent = _read_latent(args, norm_eps) if args.flag("multi_latent_attention") else None
    head_dim = args.count("v_head_dim") if latent else args.count("kv_channels", hidden // heads)
    moe = _read_moe(args, layers) if args.get("num_experts") else None
    biased = args.flag("add_bias_linear")
    arch = Architecture(
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        # Without the switch, num_query_groups keeps a default that means nothing.
        kv_heads=args.count("num_query_groups", heads) if args.flag("group_query_attention", True) else heads,
        head_dim=head_dim,
        ffn_size=None if moe and len(moe.layers) == layers else args.count("ffn_hidden_size"),
        vocab_size=args.count("vocab_size"),
        norm_eps=norm_eps,
        rope=replace(_read_rope(args), skipped_layers=_read_layers_without_rope(args, layers)),
        tied_embeddings=not args.flag("untie_embeddings_and_output_weights", None),
        qkv_bias=biased or args.flag("add_qkv_bias"),
        attention_output_bias=biased,
        mlp_bias=biased,
        qk_norm=args.flag("qk_layernorm") and not latent,
        softmax_scale=args.number("softmax_scale") if args.get("softmax_scale") else None,
        window=_read_window(args, layers),
        moe=moe,
        latent=latent,
        delta_net=_read_delta_net(args, layers) if args.get("experimental_attention_variant") in _DELTA_NET else None,
        mtp_layers=args.count("mtp_num_layers", 0, minimum=0),
        max_positions=args.count("max_position_embeddings"),
        attention_dropout=args.number("attention_dropout", 0.0),
    )
    require_modest(arch, args.origin)
    return arch


def _read_latent(args: Config, norm_eps: float) -> LatentAttention:
    q_rank = args.count("q_lora_rank") if args.get("q_lora_rank") else None
    kv_rank, plain_dim = map(args.count, ("kv_lora_rank", "qk_head_dim"))
    rope_dim = args.count("qk_pos_emb_head_dim", minimum=0)
    return LatentAttention(q_rank, kv_rank, plain_dim, rope_dim, norm_eps)


def _read_delta_net(args: Config, layers: int) -> DeltaNet:
    return DeltaNet(
        layers=_all_but_each_nth(args, "linear_attention_freq", layers),
        key_heads=args.count("linear_num_key_heads"),
        key_dim=args.count("linear_key_head_dim"),
        value_heads=args.count("linear_num_value_heads"),
        value_dim=args.count("linear_value_head_dim"),
        kernel_size=args.count("linear_conv_kernel_dim"),
    )


def _read_layers_without_rope(args: Config, layers: int) -> tuple[int, ...]:
    if isinstance(args.get("no_rope_freq"), list):
        return _marked_layers(args, "no_rope_freq")
    period = args.count("no_rope_freq", 0, minimum=0)
    return tuple(range(period - 1, layers, period)) if period else ()


def _read_rope(args: Config) -> Rope:
    scalings: list[Scaling | None] = []
    if args.flag("multi_latent_attention"):
        if args.get("rope_type", "yarn") == "yarn" and args.number("rotary_scaling_factor", 1.0) != 1:
            yarn = YarnScaling(
                args.number("rotary_scaling_factor"),
                args.count("original_max_position_embeddings", 4096),
                args.number("beta_fast", 32.0),
                args.number("beta_slow", 1.0),
                mscale=args.number("mscale", 1.0),
                mscale_all_dim=args.number("mscale_all_dim", 0.0),
            )
            scalings.append(yarn)
    elif args.get("position_embedding_type") == "yarn":
        yarn = YarnScaling(
            args.number("rotary_scaling_factor"),
            args.count("yarn_original_max_position_embeddings", 4096),
            args.number("yarn_beta_fast", 32.0),
            args.number("yarn_beta_slow", 1.0),
            args.flag("yarn_correction_range_round_to_int", True),
            args.number("mscale", 1.0),
            args.number("mscale_all_dim", 0.0),
        )
        scalings.append(yarn)
    elif args.flag("use_rope_scaling"):
        scalings.append(_llama3_scaling(args))
    elif isinstance(args.get("rope_scaling"), dict):  # ms-swift 3 keeps transformers' table
        scalings.append(read_scaling(args.section("rope_scaling"), args))
    if args.number("rotary_seq_len_interpolation_factor", 1) != 1:
        scalings.append(LinearScaling(args.number("rotary_seq_len_interpolation_factor")))
    if len(scalings) > 1:
        args.refuse("rotary_seq_len_interpolation_factor", "transformers applies one rope scaling at a time.")
    return Rope(args.number("rotary_base"), scalings[0] if scalings else None)


def _read_window(args: Config, layers: int) -> SlidingWindow | None:
    size = args.items("window_size")
    if not size:
        return None
    if len(size) != 2 or not isinstance(size[0], int) or size[0] < 0 or size[1] != 0:
        args.refuse("window_size", "Only a window that ends at the current token is supported.")
    sliding = _all_but_each_nth(args, "window_attn_skip_freq", layers)
    return SlidingWindow(size[0] + 1, sliding, args.optional_number(WINDOW_THETA)) if sliding else None


def _all_but_each_nth(args: Config, key: str, layers: int) -> tuple[int, ...]:
    """The layers that a list marks, or all but those that a period leaves out."""
    if isinstance(args.get(key), list):
        return _marked_layers(args, key)
    period = args.count(key, layers + 1)
    return tuple(layer for layer in range(layers) if (layer + 1) % period)


def _read_moe(args: Config, layers: int) -> Moe | None:
    if args.get("moe_router_load_balancing_type") == "sinkhorn":
        args.refuse("moe_router_load_balancing_type")
    if isinstance(args.get("moe_layer_freq"), list):
        sparse = _marked_layers(args, "moe_layer_freq")
    else:
        sparse = tuple(range(0, layers, args.count("moe_layer_freq", 1)))
    aux_loss = args.get("moe_aux_loss_coeff")
    routing, shared = _read_routing(args), args.count("moe_shared_expert_intermediate_size", 0, minimum=0)
    moe = Moe(
        experts=args.count("num_experts"),
        top_k=args.count("moe_router_topk"),
        ffn_size=args.count("moe_ffn_hidden_size", args.get("ffn_hidden_size")),
        layers=sparse,
        normalize_top_k=not routing.softmax or not args.flag("moe_router_pre_softmax"),
        aux_loss_coeff=float(aux_loss) if isinstance(aux_loss, int | float) else 0.0,
        routing=routing,
        shared=SharedExpert(shared, args.flag("moe_shared_expert_gate")) if shared else None,
        latent_size=args.count("moe_latent_size") if args.get("moe_latent_size") else None,
    )
    return moe if sparse else None


def _read_routing(args: Config) -> Routing:
    count = args.count("moe_router_num_groups", 1)
    chosen = args.count("moe_router_group_topk", count)
    return Routing(
        sigmoid=args.get("moe_router_score_function") == "sigmoid",
        sqrt_softplus=args.get("moe_router_score_function") == "sqrtsoftplus",
        balancing_bias=args.flag("moe_router_enable_expert_bias"),
        scale=args.number("moe_router_topk_scaling_factor", 1.0),
        groups=ExpertGroups(count, chosen, args.count("moe_router_topk") // chosen) if chosen < count else None,
    )


def _marked_layers(args: Config, key: str) -> tuple[int, ...]:
    return tuple(layer for layer, marked in enumerate(args.items(key)) if marked)

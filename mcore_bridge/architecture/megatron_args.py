"""An architecture as Megatron-LM's arguments, and the flags that set them."""

import shlex
from collections.abc import Iterator
from typing import Any

from mcore_bridge.architecture.definition import Architecture, LatentAttention, Moe
from mcore_bridge.architecture.hybrid import hybrid_args
from mcore_bridge.architecture.rope import LinearScaling, Llama3Scaling, ProportionalScaling, Rope, YarnScaling

VOCAB_MULTIPLE = 128

# Arguments whose flag is not their name. None: no flag is needed for that value.
_FLAGS: dict[tuple[str, bool], str | None] = {
    ("add_bias_linear", False): "--disable-bias-linear",
    ("add_bias_linear", True): None,
    ("add_position_embedding", True): None,
    ("bias_swiglu_fusion", False): "--no-bias-swiglu-fusion",
    ("bias_gelu_fusion", False): "--no-bias-gelu-fusion",
    ("bias_dropout_fusion", False): "--no-bias-dropout-fusion",
    ("yarn_correction_range_round_to_int", False): "--no-yarn-correction-range-round-to-int",
}
# Fields of megatron-core's config that no flag of this name sets.
_WITHOUT_FLAG = ("softmax_scale", "beta_fast", "beta_slow", "layernorm_zero_centered_gamma", "is_hybrid_model")


def padded_vocab_size(vocab_size: int, tensor_parallel: int) -> int:
    multiple = VOCAB_MULTIPLE * tensor_parallel
    return -(-vocab_size // multiple) * multiple


def to_args(arch: Architecture, tensor_parallel: int = 1) -> dict[str, Any]:
    """All that Megatron-LM's arguments can say of this model, in plain values."""
    arch.require_megatron()
    args = {
        "num_layers": arch.layers,
        "hidden_size": arch.hidden_size,
        "ffn_hidden_size": arch.ffn_size or (arch.moe and arch.moe.ffn_size),
        "num_attention_heads": arch.heads,
        "group_query_attention": True,
        "num_query_groups": arch.kv_heads,
        "kv_channels": arch.head_dim,
        "max_position_embeddings": arch.max_positions,
        "vocab_size": arch.vocab_size,
        "padded_vocab_size": padded_vocab_size(arch.vocab_size, tensor_parallel),
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "normalization": "LayerNorm" if arch.norms.layer_norm else "RMSNorm",
        "norm_epsilon": arch.norm_eps,
        "swiglu": arch.activation.function == "silu",
        "add_bias_linear": arch.all_linears_biased,
        "add_qkv_bias": arch.qkv_bias,
        "qk_layernorm": arch.qk_norm,
        "untie_embeddings_and_output_weights": not arch.tied_embeddings,
        "attention_dropout": arch.attention_dropout,
        "hidden_dropout": 0.0,
        "softmax_scale": arch.softmax_scale,
        # The parser's default even with RoPE, and a load compares it with the checkpoint's.
        "add_position_embedding": True,
        **_rope_args(arch.rope, arch.layers),
        **_rarer_args(arch),
        "window_size": None,
        "window_attn_skip_freq": None,
        "num_experts": None,
    }
    if window := arch.window:
        args["window_size"] = (window.size - 1, 0)
        if len(window.layers) < arch.layers:
            args["window_attn_skip_freq"] = _marks(window.layers, arch.layers)
    if arch.moe:
        args |= _moe_args(arch.moe, arch)
    if arch.latent:
        args |= _latent_args(arch.latent, arch)
    for block in arch.blocks:
        args |= block.megatron_args(arch)
    if arch.in_hybrid_model:
        args |= hybrid_args(arch)
    return args


def _rarer_args(arch: Architecture) -> dict[str, Any]:
    """The less common arguments, where they depart from Megatron's defaults."""
    args: dict[str, Any] = {
        "position_embedding_type": arch.learned_positions and "learned_absolute",
        "apply_layernorm_1p": arch.norms.zero_centered,
        "layernorm_zero_centered_gamma": arch.norms.zero_centered,
        "quick_geglu": arch.activation.function == "quick_gelu",
        "squared_relu": arch.activation.function == "relu2",
        "activation_func_clamp_value": arch.activation.limit,
        "glu_linear_offset": arch.activation.offset,
        "softmax_type": arch.scores.sinks and "learnable",
        "attention_output_gate": arch.scores.output_gate,
        "mtp_num_layers": arch.mtp_layers,
    }
    return {name: value for name, value in args.items() if value}


def _moe_args(moe: Moe, arch: Architecture) -> dict[str, Any]:
    routing = moe.routing
    args = {
        "num_experts": moe.experts,
        "moe_router_topk": moe.top_k,
        "moe_ffn_hidden_size": moe.ffn_size,
        "moe_layer_freq": 1 if len(moe.layers) == arch.layers else _marks(moe.layers, arch.layers),
        "moe_router_pre_softmax": not moe.normalize_top_k,
        "moe_router_load_balancing_type": "aux_loss" if moe.aux_loss_coeff else "none",
        "moe_aux_loss_coeff": moe.aux_loss_coeff,
    }
    if routing.sigmoid or routing.sqrt_softplus:
        function = "sigmoid" if routing.sigmoid else "sqrtsoftplus"
        args |= {"moe_router_score_function": function, "moe_router_dtype": "fp32"}
    if routing.balancing_bias:
        args |= {"moe_router_enable_expert_bias": True, "moe_router_dtype": "fp32"}
    if routing.scale != 1:
        args["moe_router_topk_scaling_factor"] = routing.scale
    if routing.groups:
        args |= {"moe_router_num_groups": routing.groups.count, "moe_router_group_topk": routing.groups.chosen}
    if moe.latent_size:
        args["moe_latent_size"] = moe.latent_size
    if shared := moe.shared:
        args |= {"moe_shared_expert_intermediate_size": shared.ffn_size, "moe_shared_expert_gate": shared.gated}
    if arch.all_linears_biased:  # The experts' fused kernels take no bias.
        args |= {"bias_swiglu_fusion": False, "bias_gelu_fusion": False, "bias_dropout_fusion": False}
    return args


def _latent_args(latent: LatentAttention, arch: Architecture) -> dict[str, Any]:
    """The arguments for latent attention. Latent attention makes its own rope, from arguments of other names."""
    args = {
        "multi_latent_attention": True,
        "group_query_attention": False,
        "qk_layernorm": True,
        "q_lora_rank": latent.q_rank,
        "kv_lora_rank": latent.kv_rank,
        "qk_head_dim": latent.plain_dim,
        "qk_pos_emb_head_dim": latent.rope_dim,
        "v_head_dim": arch.head_dim,
        "position_embedding_type": "rope",
        "rope_type": "rope",
        "rotary_scaling_factor": 1.0,
    }
    if isinstance(yarn := arch.rope.scaling, YarnScaling):
        args |= {
            "rope_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_max_position_embeddings,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
        }
    return args


def _rope_args(rope: Rope, layers: int) -> dict[str, Any]:
    args: dict[str, Any] = {
        "position_embedding_type": "rope",
        "rotary_base": _whole(rope.theta),
        "rotary_percent": rope.fraction,
        "rotary_seq_len_interpolation_factor": None,
        "use_rope_scaling": False,
    }
    if rope.interleaved:
        args["rotary_interleaved"] = True
    if rope.skipped_layers:
        args["no_rope_freq"] = _marks(rope.skipped_layers, layers)
    match rope.scaling:
        case LinearScaling(factor):
            args["rotary_seq_len_interpolation_factor"] = _whole(factor)
        case Llama3Scaling(factor):
            args |= {"use_rope_scaling": True, "rope_scaling_factor": factor}
        case YarnScaling() as yarn:
            args |= {
                "position_embedding_type": "yarn",
                "rotary_scaling_factor": yarn.factor,
                "yarn_original_max_position_embeddings": yarn.original_max_position_embeddings,
                "yarn_beta_fast": yarn.beta_fast,
                "yarn_beta_slow": yarn.beta_slow,
                "yarn_correction_range_round_to_int": yarn.truncate,
                "mscale": yarn.mscale,
                "mscale_all_dim": yarn.mscale_all_dim,
            }
    return args


def _marks(chosen: tuple[int, ...], layers: int) -> list[int]:
    return [int(layer in chosen) for layer in range(layers)]


def _whole(value: float) -> int | float:
    return int(value) if value == int(value) else value


def to_flags(args: dict[str, Any]) -> list[str]:
    """One entry per flag, with its value, quoted for a shell."""
    flags = []
    for name, value in args.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool) and name not in _WITHOUT_FLAG:
            flags.append(_FLAGS.get((name, value), flag if value else None))
        elif value is not None and name not in _WITHOUT_FLAG:
            text = str(value).replace(" ", "") if isinstance(value, list | tuple) else str(value)
            flags.append(f"{flag} {shlex.quote(text)}")
    return [flag for flag in flags if flag]


def stock_gaps(arch: Architecture) -> list[str]:
    """What this model computes that no flag of Megatron-LM gives."""
    return [*core_gaps(arch), *_flag_gaps(arch)]


def core_gaps(arch: Architecture) -> Iterator[str]:
    """What this model computes that no setting of megatron-core's `GPTModel` gives."""
    scales, scaling = arch.multipliers, arch.rope.scaling
    if arch.tower:
        yield "this vision tower, and the keys that ms-swift gives a model with one"
    for block in arch.blocks:
        yield from block.gaps(arch)
    if own := dict.fromkeys(name for unlike in arch.unlike for name in unlike.changes):
        yield f"layers with settings of their own ({', '.join(own)})"
    if isinstance(scaling, ProportionalScaling):
        yield "the proportional rope"
    if arch.norms.after:
        yield "norms on the outputs of attention and of the MLP"
    if arch.norms.qk_across_heads:
        yield "query and key norms across all heads"
    if arch.scores.cap or scales.logits_cap:
        yield "soft caps on the attention scores and the logits"
    if arch.window and arch.window.rope_theta:
        yield f"a second rope for the layers with a window (base {arch.window.rope_theta})"
    if isinstance(scaling, YarnScaling) and arch.rope.fraction != 1:
        yield "YaRN on a part of each head"
    if arch.moe and (groups := arch.moe.routing.groups) and groups.judged_by != arch.moe.top_k // groups.chosen:
        yield f"groups of experts that are judged by their best {groups.judged_by}"
    if arch.moe and arch.moe.routing.balancing_bias and arch.moe.routing.softmax:
        yield "a balancing bias on softmax scores"
    if arch.latent and arch.latent.norm_eps != arch.norm_eps:
        yield f"an epsilon of their own for the latents' norms ({arch.latent.norm_eps})"
    if (scales.embedding, scales.residual, scales.logits_divisor) != (1, 1, 1):
        yield (
            f"the multipliers of the embedding ({scales.embedding}), the residual branches ({scales.residual}) "
            f"and the logits (1/{scales.logits_divisor})"
        )
    if arch.head:
        yield f"a head of {arch.head.labels} label(s) in the place of the output layer"
    if isinstance(scaling, Llama3Scaling) and scaling != Llama3Scaling(scaling.factor):
        yield f"llama3 rope scaling with other values than its built-in ones ({scaling})"


def _flag_gaps(arch: Architecture) -> Iterator[str]:
    scaling = arch.rope.scaling
    if arch.activation.gated and arch.activation.function == "gelu_tanh":
        yield "a flag for a gated GELU"
    if arch.latent and isinstance(scaling, YarnScaling) and (scaling.beta_fast, scaling.beta_slow) != (32, 1):
        yield f"flags for latent attention's beta_fast ({scaling.beta_fast}) and beta_slow ({scaling.beta_slow})"
    if arch.softmax_scale is not None:
        yield f"a flag for the attention multiplier (softmax_scale = {arch.softmax_scale})"
    if isinstance(scaling, LinearScaling) and scaling.factor != int(scaling.factor):
        yield f"a flag for a fractional linear rope factor ({scaling.factor})"
    if arch.rope.theta != int(arch.rope.theta):
        yield f"a flag for a fractional rope base ({arch.rope.theta})"

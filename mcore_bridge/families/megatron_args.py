"""An architecture as Megatron-LM's arguments, and the flags that set them."""

import shlex
from typing import Any

from mcore_bridge.families.architecture import Architecture, Multipliers
from mcore_bridge.families.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling

VOCAB_MULTIPLE = 128

# Arguments whose flag is not their name. None: no flag is needed for that value.
_FLAGS: dict[tuple[str, bool], str | None] = {
    ("add_bias_linear", False): "--disable-bias-linear",
    ("add_bias_linear", True): None,
    ("add_position_embedding", True): None,
    ("bias_swiglu_fusion", False): "--no-bias-swiglu-fusion",
    ("bias_dropout_fusion", False): "--no-bias-dropout-fusion",
    ("yarn_correction_range_round_to_int", False): "--no-yarn-correction-range-round-to-int",
}


def padded_vocab_size(vocab_size: int, tensor_parallel: int) -> int:
    multiple = VOCAB_MULTIPLE * tensor_parallel
    return -(-vocab_size // multiple) * multiple


def to_args(arch: Architecture, tensor_parallel: int = 1) -> dict[str, Any]:
    """All that Megatron-LM's arguments can say of this model, in plain values."""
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
        "normalization": "RMSNorm",
        "norm_epsilon": arch.norm_eps,
        "swiglu": True,
        "add_bias_linear": arch.all_linears_biased,
        "add_qkv_bias": arch.qkv_bias,
        "qk_layernorm": arch.qk_norm,
        "untie_embeddings_and_output_weights": not arch.tied_embeddings,
        "attention_dropout": arch.attention_dropout,
        "hidden_dropout": 0.0,
        "softmax_scale": arch.softmax_scale,
        # The parser's default even with RoPE, and a load compares it with the checkpoint's.
        "add_position_embedding": True,
        **_rope_args(arch.rope),
        "window_size": None,
        "window_attn_skip_freq": None,
        "num_experts": None,
    }
    if window := arch.window:
        args["window_size"] = (window.size - 1, 0)
        if len(window.layers) < arch.layers:
            args["window_attn_skip_freq"] = [int(layer in window.layers) for layer in range(arch.layers)]
    if moe := arch.moe:
        pattern = [int(layer in moe.layers) for layer in range(arch.layers)]
        args |= {
            "num_experts": moe.experts,
            "moe_router_topk": moe.top_k,
            "moe_ffn_hidden_size": moe.ffn_size,
            "moe_layer_freq": 1 if arch.uniform_layers else pattern,
            "moe_router_pre_softmax": not moe.normalize_top_k,
            "moe_router_load_balancing_type": "aux_loss" if moe.aux_loss_coeff else "none",
            "moe_aux_loss_coeff": moe.aux_loss_coeff,
        }
        if arch.all_linears_biased:  # The experts' fused kernels take no bias.
            args |= {"bias_swiglu_fusion": False, "bias_dropout_fusion": False}
    return args


def _rope_args(rope: Rope) -> dict[str, Any]:
    args = {
        "position_embedding_type": "rope",
        "rotary_base": _whole(rope.theta),
        "rotary_percent": 1.0,
        "rotary_seq_len_interpolation_factor": None,
        "use_rope_scaling": False,
    }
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


def _whole(value: float) -> int | float:
    return int(value) if value == int(value) else value


def to_flags(args: dict[str, Any]) -> list[str]:
    """One entry per flag, with its value, quoted for a shell."""
    flags = []
    for name, value in args.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(_FLAGS.get((name, value), flag if value else None))
        elif value is not None and name != "softmax_scale":
            text = str(value).replace(" ", "") if isinstance(value, list | tuple) else str(value)
            flags.append(f"{flag} {shlex.quote(text)}")
    return [flag for flag in flags if flag]


def stock_gaps(arch: Architecture) -> list[str]:
    """What this model computes that no flag of Megatron-LM gives."""
    gaps = []
    if arch.multipliers != Multipliers():
        scales = arch.multipliers
        gaps.append(
            f"the multipliers of the embedding ({scales.embedding}), the residual branches ({scales.residual}) "
            f"and the logits (1/{scales.logits_divisor})"
        )
    if arch.softmax_scale is not None:
        gaps.append(f"a flag for the attention multiplier (softmax_scale = {arch.softmax_scale})")
    if arch.head:
        gaps.append(f"a head of {arch.head.labels} label(s) in the place of the output layer")
    scaling = arch.rope.scaling
    if isinstance(scaling, Llama3Scaling) and scaling != Llama3Scaling(scaling.factor):
        gaps.append(f"llama3 rope scaling with other values than its built-in ones ({scaling})")
    if isinstance(scaling, LinearScaling) and scaling.factor != int(scaling.factor):
        gaps.append(f"a flag for a fractional linear rope factor ({scaling.factor})")
    if arch.rope.theta != int(arch.rope.theta):
        gaps.append(f"a flag for a fractional rope base ({arch.rope.theta})")
    return gaps

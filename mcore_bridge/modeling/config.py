"""An architecture as megatron-core's `TransformerConfig`."""

import copy
import difflib
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.architecture.rope import YarnScaling
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling import blocks
from mcore_bridge.modeling.libraries import require_modules

_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "quick_gelu": quick_gelu,
    "relu2": squared_relu,
}


def require_fields(options: Mapping[str, Any], kind: Any) -> None:
    """Refuse an option that is no field of this dataclass."""
    known = [option.name for option in fields(kind)]
    for name in options.keys() - known:
        guess = difflib.get_close_matches(name, known, 1)
        raise BridgeError(f"{name} is not a field of {kind.__name__}." + (f" Is it {guess[0]}?" if guess else ""))


def transformer_config(
    arch: Architecture, parallel: Parallel, dtype: torch.dtype, overrides: Mapping[str, Any]
) -> TransformerConfig:
    require_modules(arch)
    kind = MLATransformerConfig if arch.latent else TransformerConfig
    settings = {
        **blocks.settings(arch),
        **_computing(arch, kind),
        **vars(parallel),
        "virtual_pipeline_model_parallel_size": parallel.virtual,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu_initialization": not torch.cuda.is_available(),
        "sequence_parallel": arch.moe is not None and parallel.tensor > 1,
        "moe_token_dispatcher_type": "alltoall",
        **overrides,
    }
    if arch.streams > 1 and not arch.halved and parallel.pipeline_model_parallel_size > 1:
        settings.setdefault("variable_seq_lengths", True)  # Or a stage would expect one stream.
    if isinstance(settings.get("attention_backend"), str):
        settings["attention_backend"] = AttnBackend[settings["attention_backend"]]
    biased = settings.get("moe_router_enable_expert_bias", False)
    if settings.get("moe_router_score_function", "softmax") == "softmax":  # Only our router takes a bias with it.
        settings["moe_router_enable_expert_bias"] = False
    try:
        config = kind(**settings)
    except (ValueError, AssertionError) as error:
        raise BridgeError(f"megatron-core refuses this configuration: {error}") from error
    if biased and not ((arch.moe and arch.moe.routing.balancing_bias) or config.moe_router_enable_expert_bias):
        raise BridgeError("moe_router_enable_expert_bias needs sigmoid scores, and this model has none. Leave it out.")
    config.moe_router_enable_expert_bias = biased
    require_blocks_to_run(arch, config)
    _set_yarn(config, arch)
    return config


def require_blocks_to_run(arch: Architecture, config: TransformerConfig) -> None:
    """Refuse the settings under which Megatron would compute without one of the model's blocks."""
    for block in arch.blocks:
        if block.spans_layers and config.recompute_granularity == "full":
            raise BridgeError(
                f"This model has {block.title}, which a recomputed layer would not find again. Use "
                "recompute_granularity='selective'."
            )
        for name in (name for name in block.bypassed_by if getattr(config, name, False)):
            raise BridgeError(f"This model has {block.title}, which Megatron leaves out under {name}. Turn that off.")


def layer_config(config: TransformerConfig, arch: Architecture, index: int | None) -> TransformerConfig:
    """The model's config, or a copy with one layer's own sizes and settings."""
    if (own := arch.at(index)) is arch:
        return config
    config, defaults = copy.copy(config), {option.name: option.default for option in fields(config)}
    usual, wanted = (_computing(one, type(config)) for one in (arch, own))
    for name in (name for name in usual | wanted if usual.get(name) != wanted.get(name)):
        setattr(config, name, wanted.get(name, defaults[name]))
    if index is None and config.no_rope_freq:  # Megatron may number these layers on from the decoder's.
        config.no_rope_freq = config.no_rope_freq[:1] * (arch.layers + arch.mtp_layers)
    _set_yarn(config, own)
    return config


def _computing(arch: Architecture, kind: type[TransformerConfig]) -> dict[str, Any]:
    """The fields that say what the model computes."""
    args, known = to_args(arch), {option.name for option in fields(kind)}
    if args.get("experimental_attention_variant") == "dsa":  # Ours is a mask for the usual latent attention.
        del args["experimental_attention_variant"]
    return {name: value for name, value in args.items() if name in known} | {
        "num_moe_experts": args["num_experts"],
        "layernorm_epsilon": arch.norm_eps,
        "gated_linear_unit": arch.activation.gated,
        "activation_func": _ACTIVATIONS[arch.activation.function],
    }


def _set_yarn(config: Any, arch: Architecture) -> None:
    """These are not fields: GPTModel and the attention layers look them up as attributes."""
    if isinstance(yarn := arch.rope.scaling, YarnScaling) and not arch.latent:
        config.yarn_rotary_scaling_factor = yarn.factor
        config.yarn_original_max_position_embeddings = yarn.original_max_position_embeddings
        config.yarn_beta_fast, config.yarn_beta_slow = yarn.beta_fast, yarn.beta_slow
        config.yarn_mscale, config.yarn_mscale_all_dim = yarn.mscale, yarn.mscale_all_dim
        config.yarn_correction_range_round_to_int = yarn.truncate
    else:
        vars(config).pop("yarn_rotary_scaling_factor", None)

"""An architecture as megatron-core's `TransformerConfig`."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.architecture.rope import YarnScaling
from mcore_bridge.errors import BridgeError

_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "quick_gelu": quick_gelu,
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
    args = to_args(arch)
    kind = MLATransformerConfig if arch.latent else TransformerConfig
    known = {option.name for option in fields(kind)}
    settings = {
        **{name: value for name, value in args.items() if name in known},
        **vars(parallel),
        "virtual_pipeline_model_parallel_size": parallel.virtual,
        "num_moe_experts": args["num_experts"],
        "layernorm_epsilon": arch.norm_eps,
        "gated_linear_unit": arch.activation.gated,
        "activation_func": _ACTIVATIONS[arch.activation.function],
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu_initialization": not torch.cuda.is_available(),
        "sequence_parallel": arch.moe is not None and parallel.tensor > 1,
        "moe_token_dispatcher_type": "alltoall",
        **overrides,
    }
    if isinstance(settings.get("attention_backend"), str):
        settings["attention_backend"] = AttnBackend[settings["attention_backend"]]
    try:
        config = kind(**settings)
    except (ValueError, AssertionError) as error:
        raise BridgeError(f"megatron-core refuses this configuration: {error}") from error
    if isinstance(yarn := arch.rope.scaling, YarnScaling) and not arch.latent:
        # Not fields: GPTModel and the attention layers look these up as attributes.
        config.yarn_rotary_scaling_factor = yarn.factor
        config.yarn_original_max_position_embeddings = yarn.original_max_position_embeddings
        config.yarn_beta_fast, config.yarn_beta_slow = yarn.beta_fast, yarn.beta_slow
        config.yarn_mscale, config.yarn_mscale_all_dim = yarn.mscale, yarn.mscale_all_dim
        config.yarn_correction_range_round_to_int = yarn.truncate
    return config

"""Hooks on Megatron's MLPs and mixtures of experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.identity_op import IdentityOp

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.architecture.mlps import ExpertsBesideMlp, Limits, WeightedInputs
from mcore_bridge.modeling.blocks import Layer, layers_with
from mcore_bridge.modeling.modules import replicated
from mcore_bridge.modeling.norms import Norm


def complete_layer(block: Block, layer: Layer) -> None:
    if isinstance(block, ExpertsBesideMlp):  # Its three branches take the residual stream itself.
        layer.parts.pre_mlp_layernorm = IdentityOp
        layer.parts.sharded_state_dict_keys_map |= {
            "mlp.pre_moe_layernorm.": "pre_mlp_layernorm.",
            "mlp.pre_shared_expert_layernorm.": "pre_shared_expert_layernorm.",
        }


def complete_model(block: Block, model: Any, arch: Architecture) -> None:
    for index, layer in layers_with(block, model):
        match block:
            case Limits():
                at = block.layers.index(MTP if index is None else index)
                _limit(layer.mlp, block.of_experts[at], block.of_others[at])
            case WeightedInputs():
                layer.mlp.router.routing = partial(_unnormalised, layer.mlp.router.routing, layer.mlp.router.topk)
                layer.mlp.experts.register_forward_pre_hook(_weigh_inputs)
            case ExpertsBesideMlp():
                _put_between_norms(layer.mlp, layer.config)


def _limit(mlp: Any, of_experts: float, of_others: float) -> None:
    for name, module in mlp.named_modules():
        if name.endswith("linear_fc1") and (limit := of_experts if name.startswith("experts.") else of_others):
            module.register_forward_hook(partial(_clamped, _before_silu(limit), limit))


def _before_silu(limit: float) -> float:
    """The input at which SiLU gives `limit`. To clamp there is to clamp its output, and leaves fused kernels usable."""
    low, high = 0.0, limit + 1
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if middle / (1 + math.exp(-middle)) < limit else (low, middle)
    return high


def _clamped(of_gate: float, limit: float, _linear: Any, _inputs: Any, output: Any) -> Any:
    gate, up = (output[0] if isinstance(output, tuple) else output).chunk(2, -1)
    both = torch.cat([gate.clamp(max=of_gate), up.clamp(-limit, limit)], -1)
    return (both, *output[1:]) if isinstance(output, tuple) else both


def _unnormalised(route: Callable[..., Any], top_k: int, logits: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron divides the sigmoid scores of several experts by their sum."""
    weights, chosen = route(logits, *args, **kwargs)
    if top_k > 1:
        weights = weights * logits.flatten(0, -2).topk(top_k).values.sigmoid().sum(-1, keepdim=True)
    return weights, chosen


def _weigh_inputs(_experts: Any, inputs: Any) -> tuple[Any, ...]:
    tokens, counts, weights, *rest = inputs
    return (tokens * weights.unsqueeze(-1)).type_as(tokens), counts, torch.ones_like(weights), *rest


def _put_between_norms(moe: Any, config: Any) -> None:
    for name in ("pre_moe", "post_moe", "pre_shared_expert", "post_shared_expert"):
        moe.add_module(f"{name}_layernorm", Norm(config, config.hidden_size, config.layernorm_epsilon))
    for name, size in (("scale", config.hidden_size), ("per_expert_scale", config.num_moe_experts)):
        moe.router.register_parameter(name, torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype)))
    replicated(moe.router, config)
    moe.router.register_forward_pre_hook(_scale_inputs)
    moe.router.register_forward_hook(_scale_weights)
    moe.shared_experts.forward = partial(_shared_between_norms, moe, moe.shared_experts.forward)
    moe.preprocess = partial(_norm_before, moe, moe.preprocess)
    moe.token_dispatcher.combine_postprocess = partial(_norm_after, moe, moe.token_dispatcher.combine_postprocess)


def _scale_inputs(router: Any, inputs: Any) -> tuple[Any, ...]:
    hidden, *rest = inputs
    normed = torch.nn.functional.rms_norm(hidden.float(), hidden.shape[-1:], eps=router.config.layernorm_epsilon)
    return normed.type_as(hidden) * router.scale * hidden.shape[-1] ** -0.5, *rest


def _scale_weights(router: Any, _inputs: Any, output: Any) -> tuple[Any, ...]:
    return (output[0] * router.per_expert_scale).type_as(output[0]), *output[1:]


def _shared_between_norms(moe: Any, forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    return moe.post_shared_expert_layernorm(forward(moe.pre_shared_expert_layernorm(hidden)))


def _norm_before(moe: Any, preprocess: Callable[..., Any], hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return preprocess(moe.pre_moe_layernorm(hidden), *args, **kwargs)


def _norm_after(moe: Any, combine: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return moe.post_moe_layernorm(combine(*args, **kwargs))

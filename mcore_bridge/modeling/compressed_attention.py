"""Megatron's attention for DeepSeek-V4, also without Transformer Engine and without the kernels that it asks for."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.experimental_attention_variant import csa, deepseek_v4_hybrid_attention, dsa
from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention_module_specs import (
    get_dsv4_hybrid_module_spec_for_backend,
)

from mcore_bridge.architecture.compressed_attention import ChosenPools, OneKey
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import Layer, layers_with
from mcore_bridge.modeling.norms import Norm


def settings(block: OneKey) -> dict[str, Any]:
    return {"dsa_kernel_backend": "none"}  # Megatron's default needs cuDNN's kernels, FlashMLA and a recent card.


def complete_layer(block: OneKey, layer: Layer) -> None:
    if layer.on_engine:
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        spec = get_dsv4_hybrid_module_spec_for_backend(layer.config, TESpecProvider())
    else:
        spec = get_dsv4_hybrid_module_spec_for_backend(layer.config, _LocalParts())
        spec.module = _LocalAttention
    spec.submodules.linear_o_group_proj = None  # The bare parameter, which is what a checkpoint has in any case.
    spec.params["compress_ratio"] = block.ratio
    layer.parts.self_attention = spec
    if not isinstance(csa.rotate_activation, partial):
        csa.rotate_activation = partial(_rotated_if_possible, csa.rotate_activation)


def complete_model(block: OneKey, model: Any, arch: Architecture) -> None:
    for _, layer in layers_with(block, model):
        layer.self_attention.register_forward_pre_hook(partial(_without_mask, block), with_kwargs=True)
        if isinstance(block, ChosenPools) and not layer.config.dsa_indexer_loss_coeff:
            layer.self_attention.core_attention.indexer.requires_grad_(False)  # Or weight decay alone would move it.


def doubts(block: OneKey) -> Iterator[str]:
    if isinstance(block, ChosenPools) and torch.cuda.is_available():
        yield (
            "Compressed attention runs in plain torch unless dsa_kernel_backend='cudnn', and its indexer is trained "
            "only with a dsa_indexer_loss_coeff."
        )


def _rotated_if_possible(rotate: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """The indexer turns its queries and keys alike, which changes no score. That kernel takes only bfloat16."""
    can = dsa.hadamard_transform is not None and values.is_cuda and values.dtype == torch.bfloat16
    return rotate(values) if can else values


def _without_mask(block: OneKey, _attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The model has found the mask to be plain causal, and this module takes none."""
    if kwargs.get("inference_context") is not None:
        raise BridgeError(f"Megatron has no cache for {block.title}, so it cannot generate. Serve an export.")
    if kwargs.get("packed_seq_params") is not None:
        raise BridgeError(f"This model has {block.title}, which takes no packed_seq_params. Pad on the right.")
    return args, kwargs | {"attention_mask": None}


class _WholeLinear(ColumnParallelLinear):
    """Takes the arguments of Transformer Engine's duplicated layer. This attention is never split."""

    def __init__(self, *args: Any, parallel_mode: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class _LocalParts(LocalSpecProvider):
    def linear(self) -> type:
        return _WholeLinear

    def layer_norm(self, *args: Any, **kwargs: Any) -> type:
        return Norm


class _LocalAttention(deepseek_v4_hybrid_attention.DSv4HybridSelfAttention):
    """Megatron insists on Transformer Engine here, though it uses only linear layers and norms of it."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        config = copy.copy(config)
        config.transformer_impl = "transformer_engine"
        with mock.patch.object(deepseek_v4_hybrid_attention, "TELinear", _WholeLinear), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*BatchedLinear")
            super().__init__(config, *args, **kwargs)
        config.transformer_impl = "local"

"""Megatron's attention modules, each with one small addition."""

from functools import partial
from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from mcore_bridge.modeling.modules import soft_cap


class LocalAttention(DotProductAttention):
    """Takes the channel counts that latent attention passes. `kv_channels` already is that of the values."""

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class LatentAttentionWithPlainQueries(MLASelfAttention):
    """Latent attention whose queries have no norm.

    Without a query rank, version 0.21 would put a norm before the queries that no such model has.
    """

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        return vars(submodules)


def cap_scores(cap: float, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook before the softmax."""
    return soft_cap(inputs[0], cap), *inputs[1:]


def honour_masks(softmax: Any) -> None:
    """Makes the local spec's softmax apply its window and the caller's mask, both and in full.

    Version 0.16 drops the mask where it has a window, and the fused kernel drops both. Megatron also hides a score by
    setting it to -10000, which hides nothing among scores that are lower still.
    """
    softmax.register_forward_pre_hook(partial(_with_window, softmax.window_size, softmax.scaled_masked_softmax_fusion))
    softmax.window_size, softmax.mask_func = None, _hide


def _with_window(window: tuple[int, int] | None, fused: bool, softmax: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    scores, mask, *rest = inputs
    if window:
        queries, keys = scores.shape[-2:]
        (back, ahead), cached = window, keys - queries
        inside = scores.new_ones(queries, keys, dtype=torch.bool).triu_(cached - back)
        # A mask says itself which later tokens are seen, as those of an image may be.
        mask = ~inside.tril_(cached + ahead) if mask is None else mask | ~inside
    softmax.scaled_masked_softmax_fusion = fused and mask is None
    return scores, mask, *rest


def _hide(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill_(mask, torch.finfo(scores.dtype).min)

"""Hooks that change the queries, keys and values on their way into Megatron's core attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.embeddings.rope_utils import get_pos_emb_on_this_cp_rank

from mcore_bridge.architecture import scores
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with


def complete_model(block: scores.BeforeScores, model: Any, arch: Architecture) -> None:
    for _, layer in layers_with(block, model):
        core = layer.self_attention.core_attention
        if isinstance(block, scores.Chunks):
            core.forward = partial(_in_chunks, block.size, layer.config, core.forward)
        else:
            core.register_forward_pre_hook(partial(_changed, block, layer.config, model.pg_collection.cp))


def _changed(block: scores.BeforeScores, config: Any, ranks: Any, _core: Any, inputs: Any) -> tuple[Any, ...]:
    query, key, value, *rest = inputs
    match block:
        case scores.NormedQueriesAndKeys():
            query, key = (_normed(heads, config.layernorm_epsilon) for heads in (query, key))
        case scores.NormedValues():
            value = _normed(value, config.layernorm_epsilon)
        case scores.ScaledValues():
            value = value * block.factor
        case scores.GrowingQueries() if query.ndim == 4:  # Packed sequences are within its reach.
            places = torch.arange(len(key) - len(query), len(key) * ranks.size(), device=query.device)
            places = get_pos_emb_on_this_cp_rank(places, 0, ranks) if ranks.size() > 1 else places
            gains = 1 + block.growth * torch.log1p(((places + block.first) // block.period).float())
            query = (query * gains.view(-1, 1, 1, 1)).type_as(query)
    # Transformer Engine takes views of one tensor, or three tensors, and no mix.
    return query.contiguous(), key.contiguous(), value.contiguous(), *rest


def _normed(heads: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(heads.float(), heads.shape[-1:], eps=eps).type_as(heads)


def _in_chunks(size: int, config: Any, attend: Callable[..., torch.Tensor], *inputs: Any, **options: Any) -> Any:
    """Each chunk's queries, with the keys of that chunk alone. The queries are the last of the keys' tokens."""
    query, key, value, mask = inputs
    if query.ndim == 3 or len(key) * config.context_parallel_size <= size:  # Packed sequences are within one chunk.
        return attend(*inputs, **options)
    if config.context_parallel_size > 1 or options.get("attention_bias") is not None:
        raise BridgeError(
            f"This model attends in chunks of {size:,} tokens. Longer sequences take neither context parallelism nor "
            "an attention_bias."
        )
    cached, outputs = len(key) - len(query), []
    for start in range(cached // size * size, len(key), size):
        keys, queries = slice(start, start + size), slice(max(start - cached, 0), start + size - cached)
        own = None if mask is None else mask[..., queries, keys]
        parts = query[queries], key[keys], value[keys]  # Transformer Engine takes none that starts within its storage.
        outputs.append(attend(*(part.clone() for part in parts), own, **options))
    return torch.cat(outputs)

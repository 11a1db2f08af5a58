"""Indexers that choose pools of tokens, as a mask for Megatron's attention, in plain torch."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch.nn import functional

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.pooled_indexers import MeanIndexer, PooledIndexer
from mcore_bridge.architecture.rope import YarnScaling
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with
from mcore_bridge.modeling.modules import LinearWithExtraState, whole_linear
from mcore_bridge.modeling.norms import Norm
from mcore_bridge.modeling.sparse_attention import IndexerModule, add_indexer, query_latents


def complete_model(block: PooledIndexer, model: Any, arch: Architecture) -> None:
    for _, layer in layers_with(block, model):
        attention = layer.self_attention
        if isinstance(block, MeanIndexer):
            attention.indexer = _MeanScores(block, layer.config, arch)
        else:
            add_indexer(layer, _WeightedScores(block, layer.config), model)
        attention.register_forward_pre_hook(partial(_with_choice, block), with_kwargs=True)


def doubts(block: PooledIndexer) -> Iterator[str]:
    if torch.cuda.is_available():
        yield "Sparse attention runs as a mask on full attention, and its indexer is not trained."


class _MeanScores(torch.nn.Module):
    """No gradient reaches it, in transformers either."""

    def __init__(self, block: PooledIndexer, config: Any, arch: Architecture) -> None:
        super().__init__()
        self.block, scaling = block, arch.rope.scaling
        self._gain = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0
        outputs = (block.heads + 1) * block.dim
        self.index_qk_proj = whole_linear(config.hidden_size, outputs, config, LinearWithExtraState)
        self.q_layernorm, self.k_layernorm = (Norm(config, block.dim, config.layernorm_epsilon) for _ in range(2))
        self.requires_grad_(False)

    def forward(self, hidden: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        """[batch, queries, full pools], from inputs of [tokens, batch, channels]."""
        block, full = self.block, len(hidden) // self.block.pool * self.block.pool
        queries, keys = self.index_qk_proj(hidden).unflatten(-1, (-1, block.dim)).split([block.heads, 1], 2)
        keys = keys[:full].unflatten(0, (-1, block.pool)).float().mean(1).type_as(keys)
        queries = self._turned(self.q_layernorm(queries), angles)
        keys = self._turned(self.k_layernorm(keys), angles[: full : block.pool])[:, :, 0].permute(1, 2, 0)
        return reduce(torch.add, ((head.transpose(0, 1) @ keys).relu_() for head in queries.unbind(2)))

    def _turned(self, heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        turning, still = heads.float().tensor_split([angles.shape[-1]], -1)
        first, second = turning.chunk(2, -1)
        turned = turning * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
        return torch.cat([turned * self._gain, still], -1)


class _WeightedScores(IndexerModule):
    def __init__(self, block: PooledIndexer, config: Any) -> None:
        super().__init__(block, config)
        zeros = partial(torch.zeros, dtype=config.params_dtype)
        self.index_kpool_compress_ape = torch.nn.Parameter(zeros(block.pool, block.dim), requires_grad=False)
        self.index_kpool_compress_gate = torch.nn.Parameter(zeros(block.dim, config.hidden_size), requires_grad=False)

    def forward(self, hidden: torch.Tensor, latent: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        block, full = self.block, len(hidden) // self.block.pool * self.block.pool
        pools = hidden[:full].unflatten(0, (-1, block.pool))
        gates = functional.linear(pools, self.index_kpool_compress_gate).float()
        shares = (gates + self.index_kpool_compress_ape[:, None]).softmax(1).type_as(pools)
        keys = (shares * self.k_norm(self.linear_wk(pools))).sum(1).float().permute(1, 2, 0)
        queries = self.linear_wq_b(latent).float().transpose(0, 1).split(block.dim, -1)
        weights = self.linear_weights_proj(hidden).float().transpose(0, 1).split(1, -1)
        return reduce(
            torch.add, ((head @ keys).relu_() * weight for head, weight in zip(queries, weights, strict=True))
        )


@torch.no_grad()
def _with_choice(block: PooledIndexer, attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hides from each query the full pools that the indexer passes over."""
    (hidden,), config = args, attention.config
    if kwargs.get("inference_context") is not None:
        raise BridgeError("This model's indexers have no cache. Serve an export to generate.")
    length = len(hidden) * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    if length <= block.reach:
        return None
    whole = tensor_parallel.gather_from_sequence_parallel_region(hidden) if config.sequence_parallel else hidden
    if isinstance(block, MeanIndexer):
        scores = attention.indexer(whole, kwargs["rotary_pos_emb"])
    else:
        scores = attention.core_attention.indexer(whole, query_latents(attention, hidden))
    places = torch.arange(length, device=scores.device)
    full = places[: scores.shape[-1]] < (places[:, None] + 1) // block.pool
    chosen = scores.masked_fill_(~full, -torch.inf).topk(block.kept // block.pool).indices
    passed_over = full.expand_as(scores).scatter(-1, chosen, False).repeat_interleave(block.pool, -1)
    passed_over = functional.pad(passed_over, (0, length % block.pool)).unsqueeze(1)
    mask = places > places[:, None] if kwargs["attention_mask"] is None else kwargs["attention_mask"]
    return args, kwargs | {"attention_mask": mask | passed_over}

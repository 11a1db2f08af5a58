"""Sparse attention as a mask for Megatron's latent attention, in plain torch."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.sparse_attention import NORM_EPS, BorrowedChoice, Indexer
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with
from mcore_bridge.modeling.modules import LinearWithExtraState, whole_linear
from mcore_bridge.modeling.norms import Norm


def complete_model(block: Indexer | BorrowedChoice, model: Any, arch: Architecture) -> None:
    if isinstance(block, BorrowedChoice):
        last: dict[str, Any] = {}
        for layer in model.decoder.layers:
            hook = partial(_borrow if layer.layer_number - 1 in block.layers else _lend, last)
            layer.self_attention.register_forward_pre_hook(hook, with_kwargs=True)
        return
    for _, layer in layers_with(block, model):
        add_indexer(layer, IndexerModule(block, layer.config), model)
        layer.self_attention.register_forward_pre_hook(_with_choice, with_kwargs=True)


def add_indexer(layer: Any, indexer: torch.nn.Module, model: Any) -> None:
    core = layer.self_attention.core_attention
    core.indexer = indexer
    core.sharded_state_dict = partial(_sharded_state, core, model.pg_collection.tp)


def query_latents(attention: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Those of all tokens, after their norm."""
    latent = attention.linear_q_down_proj(hidden)[0]
    if latent.shape[-1] < attention.config.q_lora_rank:
        latent = tensor_parallel.gather_from_tensor_model_parallel_region(latent)
    return attention.q_layernorm(latent)


def doubts(block: Indexer | BorrowedChoice) -> Iterator[str]:
    if isinstance(block, Indexer) and torch.cuda.is_available():
        yield "Sparse attention runs as a mask on full attention, and its indexer is not trained."


class IndexerModule(torch.nn.Module):
    """Scores each key for each query. No gradient reaches it, in transformers either."""

    def __init__(self, block: Any, config: Any) -> None:
        super().__init__()
        self.block = block
        with_mean = copy.copy(config)
        with_mean.normalization = "LayerNorm"
        linear = partial(whole_linear, config=config, kind=LinearWithExtraState)
        self.linear_wq_b = linear(config.q_lora_rank, block.heads * block.dim)
        self.linear_wk = linear(config.hidden_size, block.dim)
        self.k_norm = Norm(with_mean, block.dim, NORM_EPS)
        self.linear_weights_proj = linear(config.hidden_size, block.heads)
        self.requires_grad_(False)

    def forward(self, hidden: torch.Tensor, latent: torch.Tensor, angles: torch.Tensor, gain: float) -> torch.Tensor:
        """[batch, queries, keys], from inputs of [tokens, batch, channels]."""
        block = self.block
        queries = self._turned(self.linear_wq_b(latent).unflatten(-1, (block.heads, block.dim)), angles, gain)
        keys = self._turned(self.k_norm(self.linear_wk(hidden)).unsqueeze(2), angles, gain)[:, :, 0].permute(1, 2, 0)
        weights = self.linear_weights_proj(hidden).float().transpose(0, 1) * (block.heads * block.dim) ** -0.5
        scores = keys.new_zeros(len(keys), len(hidden), len(hidden))
        for head in range(block.heads):  # All heads at once would take as much memory as attention itself.
            scores.addcmul_((queries[:, :, head].transpose(0, 1) @ keys).relu_(), weights[..., head, None])
        return scores

    def _turned(self, heads: torch.Tensor, angles: torch.Tensor, gain: float) -> torch.Tensor:
        """The rope on the first channels. Queries and keys get the same order of channels, which is all that counts."""
        half = angles.shape[-1] // 2
        turning, still = heads.float().split([2 * half, heads.shape[-1] - 2 * half], -1)
        first, second = (turning[..., ::2], turning[..., 1::2]) if self.block.interleaved else turning.chunk(2, -1)
        cos, sin = angles[..., :half].cos() * gain, angles[..., :half].sin() * gain
        return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1)


def _sharded_state(core: Any, ranks: Any, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
    state = core.state_dict(keep_vars=True)
    groups = {"tp_group": ranks, "dp_cp_group": metadata["dp_cp_group"]}
    return make_sharded_tensors_for_checkpoint(state, prefix, {}, sharded_offsets, **groups)


@torch.no_grad()
def _with_choice(attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hides from each query all but the keys that the indexer scores highest among those that it may see."""
    (hidden,), config, indexer = args, attention.config, attention.core_attention.indexer
    kept, cache = indexer.block.kept, kwargs.get("inference_context")
    length = len(hidden) * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    if length + (cache.sequence_len_offset if cache else 0) <= kept:
        return None
    if cache:
        raise BridgeError(f"The indexer has no cache, so generation ends at {kept:,} tokens. Serve an export for more.")
    latent = query_latents(attention, hidden)
    if config.sequence_parallel:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
    angles = attention.rotary_pos_emb(length)
    scores = indexer(hidden, latent, *angles if isinstance(angles, tuple) else (angles, 1.0))
    mask = kwargs["attention_mask"]
    mask = scores.new_ones(1, 1, length, length, dtype=torch.bool).triu_(1) if mask is None else mask
    chosen = scores.masked_fill_(mask.all(1), -torch.inf).topk(kept).indices
    passed_over = torch.ones_like(scores, dtype=torch.bool).scatter_(-1, chosen, False)
    return args, kwargs | {"attention_mask": mask | passed_over.unsqueeze(1)}


def _lend(last: dict[str, Any], _attention: Any, _args: Any, kwargs: dict[str, Any]) -> None:
    last["attention_mask"] = kwargs["attention_mask"]


def _borrow(last: dict[str, Any], _attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | last

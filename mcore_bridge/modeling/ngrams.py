"""Embeddings of hashed n-grams, added to the streams on their way into a layer."""

from itertools import accumulate
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from torch.nn import functional

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.ngrams import Ngrams
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with
from mcore_bridge.modeling.modules import LinearWithExtraState, replicated, whole_linear
from mcore_bridge.modeling.norms import NormOfEachStream

# The tokens travel as the mask of the cross-attention that these layers lack. Megatron keeps it for a recomputation.
_TOKENS = "context_mask"


def complete_model(block: Ngrams, model: Any, arch: Architecture) -> None:
    for index, layer in layers_with(block, model):
        assert index is not None
        if not model.pre_process:
            raise BridgeError(f"Layer {index} has {block.title}. Put it on the first pipeline stage, with the tokens.")
        layer.per_layer_embedding = _Addition(_Tables(block, index, arch, model), arch.streams)
        layer.register_forward_pre_hook(_with_ngrams, with_kwargs=True)
    if model.pre_process:
        _Tokens(block, model)


class _Tokens:
    def __init__(self, block: Ngrams, model: Any) -> None:
        self._block, self._ids = block, list[torch.Tensor]()
        model.embedding.register_forward_pre_hook(self._note, with_kwargs=True)
        model.decoder.register_forward_pre_hook(self._pass_on, with_kwargs=True)
        model.register_forward_hook(lambda *_: self._ids.clear(), always_call=True)

    def _note(self, _embedding: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._ids[:] = [args[0] if args else kwargs["input_ids"]]

    def _pass_on(self, _decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._ids:
            raise BridgeError(f"This model has {self._block.title}, which it looks up by token. Pass no decoder_input.")
        return args, kwargs | {_TOKENS: self._ids.pop()}


def _with_ngrams(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    streams = layer.per_layer_embedding(args[0] if args else kwargs["hidden_states"], kwargs[_TOKENS])
    return ((streams, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": streams})


class _Tables(MegatronModule):
    def __init__(self, block: Ngrams, layer: int, arch: Architecture, model: Any) -> None:
        super().__init__(model.config)
        self.block, self.tp_group, rows = block, model.pg_collection.tp, block.head_rows(layer)
        self.ngram_embedding = tensor_parallel.VocabParallelEmbedding(
            block.rows(layer),
            block.dim // block.heads,
            init_method=self.config.init_method,
            config=self.config,
            tp_group=self.tp_group,
        )
        self.register_buffer("layer_multipliers", torch.tensor(_multipliers(block, layer, arch.vocab_size)))
        self.register_buffer("ngram_heads_vocab_sizes", torch.tensor(rows))
        self.register_buffer("ngram_heads_offsets", torch.tensor([0, *accumulate(rows[:-1])]))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """[tokens, batch, channels], from ids of [batch, tokens]."""
        block, earlier = self.block, ids.long()
        hashes, ended = [earlier * self.layer_multipliers[0]], torch.zeros_like(ids, dtype=torch.bool)
        for multiplier in self.layer_multipliers[1:]:
            earlier = functional.pad(earlier, (1, -1), value=block.separator)
            ended = ended | (earlier == block.separator)
            hashes.append(hashes[-1] ^ earlier.masked_fill(ended, block.separator) * multiplier)
        of_heads = torch.stack(hashes[1:], -1).repeat_interleave(block.heads_per_length, -1)
        rows = of_heads % self.ngram_heads_vocab_sizes + self.ngram_heads_offsets
        found = self.ngram_embedding(rows.flatten(1)).view(*ids.shape, -1).transpose(0, 1).contiguous()
        return tensor_parallel.scatter_to_sequence_parallel_region(found) if self.config.sequence_parallel else found


def _multipliers(block: Ngrams, layer: int, vocab_size: int) -> list[int]:
    """Those of a new model: odd numbers from SplitMix64, so small that no product with a token overflows."""
    seed, found = block.seed + 10007 * block.layers.index(layer), []
    for step in range(2, block.longest + 2):
        value = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            value = (value ^ value >> shift) * factor % 2**64
        found.append(value % ((2**63 - 1) // vocab_size // 2) * 2 + 1)
    return found


class _Addition(MegatronModule):
    """Each stream takes as much of the n-grams' value as it agrees with their key."""

    def __init__(self, tables: _Tables, count: int) -> None:
        super().__init__(tables.config)
        block, config, width = tables.block, self.config, count * tables.config.hidden_size
        self.ple_embedding, self.tp_group = tables, tables.tp_group
        self.key_proj = whole_linear(block.dim, width, config, LinearWithExtraState)
        self.value_proj = whole_linear(block.dim, config.hidden_size, config, LinearWithExtraState)
        self.norm_key, self.norm_query, self.norm_conv = (NormOfEachStream(config, count) for _ in range(3))
        sizes = {"dilation": block.longest, "padding": block.longest * (block.kernel_size - 1), "groups": width}
        conv = torch.nn.Conv1d(width, width, block.kernel_size, **sizes, bias=False, dtype=config.params_dtype)
        self.conv1d = replicated(conv, config)
        torch.nn.init.zeros_(conv.weight)

    def forward(self, streams: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        found, hidden = self.ple_embedding(ids), self.config.hidden_size
        products = self.norm_key(self.key_proj(found)) * self.norm_query(streams)
        scores = products.unflatten(-1, (-1, hidden)).sum(-1, keepdim=True) * hidden**-0.5
        shares = (scores.abs().clamp_min(1e-6).sqrt() * scores.sign()).sigmoid()
        values = (shares * self.value_proj(found).unsqueeze(-2)).flatten(-2)
        return streams + (values + self._convolved(self.norm_conv(values)))

    def _convolved(self, values: torch.Tensor) -> torch.Tensor:
        count, start = len(values), 0
        if self.config.sequence_parallel:
            values, start = tensor_parallel.gather_from_sequence_parallel_region(values), self.tp_group.rank() * count
        return functional.silu(self.conv1d(values.permute(1, 2, 0))[..., start : start + count]).permute(2, 0, 1)

"""Sparse attention whose indexer chooses whole pools of neighbouring tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.architecture.sparse_attention import borrowing_layers, indexer_rules
from mcore_bridge.mapping.rules import Rule

_SIZES = ("n_heads", "head_dim", "topk", "kpool")


@dataclass(frozen=True)
class PooledIndexer(Block):
    """A query also sees the tokens of its own pool, until that is full."""

    heads: int
    dim: int
    kept: int  # tokens for each query
    pool: int

    module = "pooled_indexers"
    counts_places = True
    beyond_engine = "take a mask that an indexer makes"
    bypassed_by = ("flash_decode",)

    @property
    def reach(self) -> int:
        return (self.kept // self.pool + 1) * self.pool - 1


@dataclass(frozen=True)
class MeanIndexer(PooledIndexer):
    """Qwen's. A pool's key is the mean of its tokens' keys."""

    title = "sparse attention over pools of tokens"

    def rules(self, layer: Scope) -> Iterator[Rule]:
        shapes = {"index_qk_proj": ((self.heads + 1) * self.dim, layer.arch.hidden_size)}
        for name, shape in (shapes | {f"{part}_layernorm": (self.dim,) for part in "qk"}).items():
            tensor = layer.tensor(f"self_attn.indexer.{name}.weight", *shape)
            yield layer.rule(f"self_attention.indexer.{name}.weight", tensor)


def with_mean_indexer(arch: Architecture, config: Config) -> Architecture:
    layers = [layer for layer in range(arch.layers) if not arch.block_in("attention", layer)]
    config.insist("indexer_kv_heads", 1)
    sizes = (config.count(f"indexer_{key}") for key in ("n_heads", "head_dim", "budget", "compress_ratio"))
    block = MeanIndexer((*layers, MTP), *sizes)
    if block.kept % block.pool:
        config.refuse("indexer_budget", "It must be a multiple of indexer_compress_ratio.")
    if block.dim < int(arch.head_dim * arch.rope.fraction):
        config.refuse("indexer_head_dim", "It must be at least the channels that the rope turns.")
    return arch.with_blocks(block)


@dataclass(frozen=True)
class WeightedIndexer(PooledIndexer):
    """GLM's. It is DeepSeek's without a rope, and each channel of a pool's key is a learned mix of its tokens'."""

    title = "sparse latent attention over pools of tokens"
    letter = "D"
    reads_latents = True

    def rules(self, layer: Scope) -> Iterator[Rule]:
        yield from indexer_rules(layer, self.heads, self.dim)
        for part, shape in (("ape", (self.pool, self.dim)), ("gate", (self.dim, layer.arch.hidden_size))):
            name = f"indexer.index_kpool_compress_{part}"
            yield layer.rule(f"self_attention.core_attention.{name}", layer.tensor(f"self_attn.{name}", *shape))

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        sizes = {"n_heads": self.heads, "head_dim": self.dim, "topk": self.kept, "kpool": self.pool}
        return {"experimental_attention_variant": "dsa"} | {f"dsa_indexer_{name}": size for name, size in sizes.items()}


def with_weighted_indexer(arch: Architecture, config: Config) -> Architecture:
    layers = [layer for layer in range(arch.layers) if not arch.block_in("attention", layer)]
    config.require("index_kpool_always_select_tail", True)
    key, borrowing = borrowing_layers(arch, config)
    if {*borrowing} & {*layers}:
        config.refuse(key, "Each layer with sparse attention must have an indexer of its own.")
    block = WeightedIndexer((*layers, MTP), *(config.count(f"index_{key}") for key in _SIZES))
    if block.kept % block.pool:
        config.refuse("index_topk", "It must be a multiple of index_kpool.")
    return arch.with_blocks(block)

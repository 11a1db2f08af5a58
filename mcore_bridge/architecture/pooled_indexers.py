"""Sparse attention whose indexer chooses whole pools of neighbouring tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.mapping.rules import Rule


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

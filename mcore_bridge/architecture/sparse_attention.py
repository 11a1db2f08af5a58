"""DeepSeek's sparse attention: an indexer chooses the tokens that latent attention may see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import layers_of_kind
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.mapping.rules import Rule

NORM_EPS = 1e-6


@dataclass(frozen=True)
class Indexer(Block):
    heads: int
    dim: int
    kept: int  # tokens for each query
    interleaved: bool  # its rope, whatever attention's is

    title = "sparse attention"
    module = "sparse_attention"
    reads_latents = True
    beyond_engine = "take a mask that an indexer makes"
    bypassed_by = ("flash_decode", "cache_mla_latents")

    @property
    def reach(self) -> int:
        return self.kept

    def rules(self, layer: Scope) -> Iterator[Rule]:
        return indexer_rules(layer, self.heads, self.dim)

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        return {
            "experimental_attention_variant": "dsa",
            "dsa_indexer_n_heads": self.heads,
            "dsa_indexer_head_dim": self.dim,
            "dsa_indexer_topk": self.kept,
            "dsa_indexer_rope_interleaved": self.interleaved,
            "dsa_indexer_k_norm_epsilon": NORM_EPS,
        }

    def gaps(self, arch: Architecture) -> Iterator[str]:
        yield "this indexer before megatron-core 0.21 (that of 0.16 rotates other channels)"


@dataclass(frozen=True)
class BorrowedChoice(Block):
    """Its layers have no indexer, and see the tokens that the last one chose."""

    title = "layers that take an earlier indexer's choice"
    module = "sparse_attention"
    spans_layers = True


def indexer_rules(layer: Scope, heads: int, dim: int) -> Iterator[Rule]:
    arch, latent = layer.arch, layer.arch.latent
    assert latent is not None and latent.q_rank is not None
    shapes = {
        "wq_b.weight": (heads * dim, latent.q_rank),
        "wk.weight": (dim, arch.hidden_size),
        "k_norm.weight": (dim,),
        "k_norm.bias": (dim,),
        "weights_proj.weight": (heads, arch.hidden_size),
    }
    for name, shape in shapes.items():
        key = f"self_attention.core_attention.indexer.{'linear_' * (len(shape) == 2)}{name}"
        yield layer.rule(key, layer.tensor(f"self_attn.indexer.{name}", *shape))


def borrowing_layers(arch: Architecture, config: Config) -> tuple[str, list[int]]:
    """The layers that GLM's config gives no indexer of their own, and the key that says so."""
    key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    if isinstance(pattern := config.get(key), str):
        config = config.overridden(**{key: [{"F": "full", "S": "shared"}.get(letter) for letter in pattern]})
    borrowing = layers_of_kind(arch, config, key, ("shared", "full"))
    if borrowing is None:
        period, offset = (
            config.count("index_topk_freq", 1, minimum=0) or 1,
            config.count("index_skip_topk_offset", 2, minimum=0),
        )
        borrowing = [layer for layer in range(offset, arch.layers) if (layer - offset + 1) % period]
    return key, borrowing


def with_indexer(arch: Architecture, config: Config, interleaved: bool, borrowing: Sequence[int] = ()) -> Architecture:
    config.count("q_lora_rank")  # The indexer's queries come from that latent.
    if any(kind != "indexed_attention" for kind in config.items("layer_types")):
        config.defer("layer_types", "It must give indexed_attention for each layer.")
    own = (*(layer for layer in range(arch.layers) if layer not in borrowing), MTP)
    heads, dim, kept = (config.count(key) for key in ("index_n_heads", "index_head_dim", "index_topk"))
    indexer = Indexer(own, heads, dim, kept, interleaved)
    if indexer.dim < config.count("qk_rope_head_dim"):
        config.refuse("index_head_dim", "It must be at least qk_rope_head_dim.")
    return arch.with_blocks(indexer, BorrowedChoice(tuple(borrowing)))

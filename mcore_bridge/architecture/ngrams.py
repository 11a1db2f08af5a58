"""Embeddings of hashed n-grams, which some layers add to the residual streams before their attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, islice

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule

_TABLE = "ple_embedding.ngram_embedding"
# Past these, finding the primes or listing the shards would take for ever.
_MOST = {"ngram_size": 16, "heads_per_ngram": 64, "ngram_vocab_size_base": 2**32, "split_ngram_parts": 2**14}


@dataclass(frozen=True)
class Ngrams(Block):
    """Each head hashes a token with those before it into rows of its own, whose count is a prime."""

    longest: int  # There are heads for each length from 2 to this.
    heads_per_length: int
    dim: int  # of all heads together
    least_rows: int  # of a head
    multiple: int  # of which a table's rows are one
    kernel_size: int
    separator: int  # the token that no n-gram reaches back across
    seed: int = field(compare=False)  # A checkpoint holds what follows from it.
    shards: int = field(compare=False)  # of a table in Hugging Face files

    title = "embeddings of n-grams"
    module = "ngrams"
    reads_tokens = joined_in_memory = True
    bypassed_by = ("overlap_moe_expert_parallel_comm",)

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    def head_rows(self, layer: int) -> tuple[int, ...]:
        first = self.layers.index(layer) * self.heads
        return _primes(self.least_rows, len(self.layers) * self.heads)[first : first + self.heads]

    def rows(self, layer: int) -> int:
        return -(-sum(self.head_rows(layer)) // self.multiple) * self.multiple

    def rules(self, layer: Scope) -> Iterator[Rule]:
        assert layer.layer is not None
        hidden, width = layer.arch.hidden_size, layer.arch.streams * layer.arch.hidden_size
        shapes = {
            "key_proj.weight": (width, self.dim),
            "value_proj.weight": (hidden, self.dim),
            **{f"norm_{part}.weight": (width,) for part in ("key", "query", "conv")},
            "conv1d.weight": (width, 1, self.kernel_size),
            "ple_embedding.layer_multipliers": (self.longest,),
            **{f"ple_embedding.ngram_heads_{part}": (self.heads,) for part in ("vocab_sizes", "offsets")},
        }
        for name, shape in shapes.items():
            tensor = layer.tensor(f"ple.{name}", *shape)
            yield layer.rule(f"per_layer_embedding.{name}", tensor, never_rounded=not name.endswith(".weight"))
        rows, dim = self.rows(layer.layer), self.dim // self.heads
        step = -(-rows // self.shards)
        shards = (
            layer.tensor(f"ple.{_TABLE}.shard_{number}.weight", min(step, rows - start), dim)
            for number, start in enumerate(range(0, rows, step))
        )
        table = layer.rule(f"per_layer_embedding.{_TABLE}.weight", *shards, tp_axis=0)
        yield replace(table, in_memory=layer.tensor(f"ple.{_TABLE}.weight", rows, dim))

    def split_sizes(self, arch: Architecture) -> dict[str, int]:
        return {f"rows of layer {layer}'s n-grams": self.rows(layer) for layer in self.layers}


@cache
def _primes(least: int, wanted: int) -> tuple[int, ...]:
    found = (n for n in count(max(least, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    return tuple(islice(found, wanted))


def with_ngrams(arch: Architecture, config: Config) -> Architecture:
    numbers, linear = config.items("ple_layer_ids"), arch.delta_net.layers if arch.delta_net else ()
    if not numbers:
        return arch
    if any(type(number) is not int or number - 1 not in linear for number in numbers):
        config.refuse("ple_layer_ids", "It must list linear_attention layers, counted from 1.")
    for key in (key for key, most in _MOST.items() if config.count(key) > most):
        config.refuse(key, f"It must be at most {_MOST[key]:,}.")
    ends = config.get("eos_token_id")
    first_end = config.overridden(eos_token_id=next(iter(ends), None) if isinstance(ends, list) else ends)
    block = Ngrams(
        layers=tuple(sorted({number - 1 for number in numbers})),
        longest=config.count("ngram_size", minimum=2),
        heads_per_length=config.count("heads_per_ngram"),
        dim=config.count("ple_embed_dim", arch.hidden_size),
        least_rows=config.count("ngram_vocab_size_base"),
        multiple=config.count("make_ngram_vocab_size_divisible_by"),
        kernel_size=config.count("ple_conv_kernel_size"),
        separator=first_end.count("eos_token_id", minimum=0),
        seed=config.count("seed", minimum=0),
        shards=config.count("split_ngram_parts"),
    )
    if block.dim % block.heads:
        config.refuse("ple_embed_dim", f"It must be a multiple of the {block.heads} heads of the n-grams.")
    return arch.with_blocks(block)

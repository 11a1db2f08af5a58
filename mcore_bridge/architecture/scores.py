"""Blocks that change what attention does with its queries, keys and values. None has a parameter."""

import math
from dataclasses import dataclass
from typing import ClassVar

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import Block


@dataclass(frozen=True)
class BeforeScores(Block):
    module = "scores"
    changes_parameters = False
    bypassed_by: ClassVar[tuple[str, ...]] = ("flash_decode",)


@dataclass(frozen=True)
class GrowingQueries(BeforeScores):
    """Each query is multiplied by `1 + growth * log(1 + floor((first + position) / period))`."""

    growth: float
    period: int
    first: int

    title = "queries that grow with their position"
    counts_places = True

    @property
    def reach(self) -> int:
        return self.period - self.first


@dataclass(frozen=True)
class Chunks(BeforeScores):
    """A token sees only those of its own chunk."""

    size: int

    title = "attention in chunks"
    counts_places = True

    @property
    def reach(self) -> int:
        return self.size


@dataclass(frozen=True)
class NormedQueriesAndKeys(BeforeScores):
    title = "query and key norms without weights"


@dataclass(frozen=True)
class NormedValues(BeforeScores):
    title = "a norm of the values"


@dataclass(frozen=True)
class ScaledValues(BeforeScores):
    factor: float

    title = "a multiplier of the values"


@dataclass(frozen=True)
class LongRope(Block):
    """Each frequency of the rope is divided by a factor: the long one in a sequence of more than `original` tokens."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original: int
    attention_factor: float

    title = "the longrope scaling"
    module = "rope"
    changes_parameters = False
    counts_places = True
    bypassed_by = ("flash_decode", "fused_single_qkv_rope")

    @property
    def reach(self) -> int:
        return self.original


def read_long_rope(arch: Architecture, config: Config, table: Config) -> LongRope:
    original, frequencies = (
        config.count("original_max_position_embeddings"),
        int(arch.head_dim * arch.rope.fraction) // 2,
    )
    short, long = (tuple(table.numbers(key, frequencies)) for key in ("short_factor", "long_factor"))
    factor = table.number("factor", arch.max_positions / original)
    usual = math.sqrt(1 + math.log(factor, original)) if factor > 1 and original > 1 else 1.0
    for key in ("short_mscale", "long_mscale"):
        table.require(key)
    return LongRope(tuple(range(arch.layers)), short, long, original, table.number("attention_factor", usual))

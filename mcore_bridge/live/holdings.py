"""Which ranks hold which shards. Replicas are described once, so that nothing here grows with their number."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mcore_bridge.live.shards import Shard
from mcore_bridge.mapping.rules import EXPERTS
from mcore_bridge.transfer.ranks import Ranks


class Holding(NamedTuple):
    """Shards that each of these ranks holds, in parameters of the same names."""

    ranks: Sequence[int]
    shards: Sequence[Shard]


@dataclass(frozen=True, slots=True, eq=False)
class Holders:
    """The ranks that hold some values. All values with the same ranks share one."""

    ranks: tuple[int, ...]
    members: frozenset[int]

    @classmethod
    def of(cls, *ranks: int) -> "Holders":
        return cls(tuple(sorted(members := frozenset(ranks))), members)


def gather_holdings(local: Sequence[Shard], ranks: Ranks) -> list[Holding]:
    """All ranks' shards. The ranks compare digests, and only the first with each description sends it."""
    own = dict(described(local))
    holders: dict[tuple[bytes, int], list[int]] = defaultdict(list)
    for rank, labels in enumerate(ranks.gather(list(own))):
        for label in labels:
            holders[label].append(rank)
    ends = list(accumulate(size for _, size in holders))
    pool = np.zeros(ends[-1] if ends else 0, np.uint8)
    slots = {label: pool[end - label[1] : end] for label, end in zip(holders, ends, strict=True)}
    for label, description in own.items():
        if holders[label][0] == ranks.rank:
            slots[label][:] = np.frombuffer(description, np.uint8)
    ranks.add_up(pool)
    return [Holding(holders[label], pickle.loads(slot.tobytes())) for label, slot in slots.items()]


def described(local: Sequence[Shard]) -> Iterator[tuple[tuple[bytes, int], bytes]]:
    """A rank's shards as bytes, each lot with its digest and size. Experts have other replicas than the rest."""
    for experts in (False, True):
        if shards := [shard for shard in local if (EXPERTS in shard.key) == experts]:
            description = pickle.dumps(shards)
            yield (hashlib.sha256(description).digest(), len(description)), description

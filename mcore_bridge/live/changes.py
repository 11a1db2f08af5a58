"""Exports the values that have changed since the last such export.

Each piece of a Hugging Face tensor has one keeper among the ranks that hold it. The keeper compares the piece, as it
would be exported, with a copy on the host, and sends from that copy.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mcore_bridge.errors import BridgeError
from mcore_bridge.live.batches import in_order
from mcore_bridge.live.exchange import Exchange, Parameters, held, received
from mcore_bridge.live.exchange_plan import Piece, aligned, pieces_by_tensor
from mcore_bridge.live.holdings import Holders
from mcore_bridge.live.host_copy import HostCopy
from mcore_bridge.live.live_layout import LiveLayout
from mcore_bridge.live.shards import Name
from mcore_bridge.mapping.dtypes import DTYPES, DType
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.transfer.ranks import Ranks

PIECE_BYTES = 16 << 20  # It does not follow the bucket's size, which may differ from call to call.
INT32_VALUES = 1 << 31  # in the largest tensor that int32 can index
_WHOLE, _INDICES, _VALUES = "whole", "indices", "values"

Change = tuple[str, torch.Size, torch.Tensor | None, torch.Tensor]


class Feed(NamedTuple):
    """What is sent, and to whom. Changes only add up within one feed."""

    layout: LiveLayout
    dtype: DType | None
    rank0_only: bool


class Baseline:
    """What the receivers of a feed have been sent."""

    def __init__(self, feed: Feed, ranks: Ranks) -> None:
        self.feed, self._ranks, self._tensors = feed, ranks, feed.layout.exported_as(feed.dtype)
        by_tensor = pieces_by_tensor(feed.layout, PIECE_BYTES, {})
        self._pieces = [piece for name in in_order(self._tensors) for piece in by_tensor[name]]
        self._keepers = list(_keepers(self._pieces))
        self._copies: dict[int, HostCopy] = {}  # by the piece's number
        self.call: object = None  # the one that may still be read
        self.read_to_end = False

    def settle(self) -> None:
        for copy in self._copies.values():
            copy.settle()

    def compare(self, parameters: Parameters) -> np.ndarray:
        """How many values of each piece this rank owes."""
        counts, offsets = np.zeros(len(self._pieces), np.int32), self.feed.layout.correspondence.offsets
        for number, (piece, keeper) in enumerate(zip(self._pieces, self._keepers, strict=True)):
            if self._ranks.rank in keeper.members:
                values = held(piece, parameters)
                values = values.float() - offsets[piece.name] if piece.name in offsets else values
                values = values.to(getattr(torch, self._tensors[piece.name].dtype.name))
                if number in self._copies:
                    self._copies[number].update(values)
                else:
                    self._copies[number] = HostCopy(values)
                counts[number] = self._copies[number].count
        return counts

    def send(self, counts: Sequence[int], target: torch.device, bucket: int) -> Iterator[Change]:
        """`counts` are those of all ranks."""
        call, (parcels, tensors) = self.call, self._parcels(counts)
        exchange = Exchange(parcels, [list(parcels)] if self.feed.rank0_only else None, bucket, self._ranks, {})
        arrivals = received(exchange.run(self._contents, target, tensors))
        for label, first in arrivals:
            name, _, kind = label.rpartition(":")
            indices, values = (None, first) if kind == _WHOLE else _ascending(first, next(arrivals)[1])
            del first
            try:
                yield name, torch.Size(self._tensors[name].shape), indices, values
            except GeneratorExit:
                if self.feed.rank0_only and self.call is call:  # The other ranks cannot know, and send on.
                    deque(arrivals, maxlen=0)
                raise
            del indices, values
            if self.call is not call:
                raise BridgeError("export_changes was called again before this call had ended. Read only the newest.")
        self.read_to_end = True

    def _parcels(self, counts: Sequence[int]) -> tuple[dict[str, list[Piece]], dict[str, TensorInfo]]:
        """What travels, as tensors that are made of pieces: each changed tensor, or its indices and its values."""
        numbers: dict[str, list[int]] = {}
        for number, piece in enumerate(self._pieces):
            numbers.setdefault(piece.name, []).append(number)
        parcels, tensors = {}, {}
        for name, own in numbers.items():
            info, total = self._tensors[name], sum(counts[number] for number in own)
            index = DTYPES["int32" if math.prod(info.shape) <= INT32_VALUES else "int64"]
            if total * (index.itemsize + info.dtype.itemsize) > info.nbytes:
                label = f"{name}:{_WHOLE}"
                parcels[label], tensors[label] = [self._parcel(n, _WHOLE, info.dtype) for n in own], info
            elif total:
                for kind, dtype in ((_INDICES, index), (_VALUES, info.dtype)):
                    label, owing = f"{name}:{kind}", {n: counts[n] for n in own if counts[n]}
                    parcels[label], tensors[label] = self._in_a_row(owing, kind, dtype), TensorInfo((total,), dtype)
        return parcels, tensors

    def _in_a_row(self, counts: Mapping[int, int], kind: str, dtype: DType) -> list[Piece]:
        parcels, start = [], 0
        for number, count in counts.items():
            line = {"shape": (count,), "packed_strides": (1,), "target_strides": (1,), "target_offset": start}
            parcels.append(self._parcel(number, kind, dtype, **line))
            start += count
        return parcels

    def _parcel(self, number: int, kind: str, dtype: DType, **geometry: Any) -> Piece:
        piece = self._pieces[number]
        return replace(
            piece,
            name=f"{piece.name}:{kind}",
            dtype=dtype.name,
            nbytes=aligned(math.prod(geometry.get("shape", piece.shape)) * dtype.itemsize),
            holders=self._keepers[number],
            parameter=(number, kind),
            source_offset=0,
            source_strides=geometry.get("packed_strides", piece.packed_strides),
            **geometry,
        )

    def _contents(self, parcel: Name) -> torch.Tensor:
        number, kind = parcel
        copy = self._copies[number]
        if kind == _WHOLE:
            return copy.values
        return copy.owed_values() if kind == _VALUES else copy.owed_indices(self._pieces[number])

    def forget(self) -> None:
        self.call = None
        self._copies.clear()


_baselines: WeakKeyDictionary[Any, Baseline] = WeakKeyDictionary()


def export_changes(
    model: Any, feed: Feed, parameters: Parameters, ranks: Ranks, target: torch.device, bucket: int, from_scratch: bool
) -> Iterator[Change]:
    """The changes of `model`, a rank's first chunk. Ranks learn only here whether all read the last call to its end."""
    baseline = _baselines.get(model)
    goes_on = baseline is not None and baseline.feed == feed and not from_scratch
    votes = ranks.gather((goes_on, baseline is not None and baseline.read_to_end))
    if baseline is None or not all(own for own, _ in votes):
        if baseline:
            baseline.forget()
        baseline = _baselines[model] = Baseline(feed, ranks)
    elif all(read for _, read in votes):
        baseline.settle()
    baseline.call, baseline.read_to_end = object(), False
    counts = ranks.on_all(lambda: baseline.compare(parameters))
    ranks.add_up(counts)
    return baseline.send(counts.tolist(), target, bucket)


def _keepers(pieces: Sequence[Piece]) -> Iterator[Holders]:
    """For each piece, the one of its holders that has least so far."""
    loads = cache(lambda holders: [(0, rank) for rank in holders.ranks])
    alone = cache(Holders.of)
    for piece in pieces:
        load, rank = (heap := loads(piece.holders))[0]
        heapq.heapreplace(heap, (load + piece.nbytes, rank))
        yield alone(rank)


def _ascending(indices: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """So that the result does not depend on the parallel sizes."""
    if bool((indices[1:] > indices[:-1]).all()):
        return indices, values
    indices, order = indices.sort()
    return indices, values[order]

"""Finds the parameters in the buckets of Megatron's distributed optimizer, which name none.

Each chunk of a weight is one rank's parameter, or a part of one, and its master rounds to it. So the values tell where
it lies, at any parallel sizes and in any order of modules. Only chunks with equal values need that order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.boxes import Box, flat_range, shape_of, span_at, volume
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store
from mcore_bridge.optimizer.pieces import Piece
from mcore_bridge.optimizer.proof import rounded_to
from mcore_bridge.optimizer.values import WEIGHTS_ALONE

BUCKET = re.compile(
    r"(?P<buffer>.*optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_\d+\..*)\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>\w+)"
)
_ALIGNMENT, _FIRST, _SAMPLE = 64, 8, 4096
_INPUT_NORM = r"input_layernorm\.|linear_qkv\.layer_norm_"
_AFTER_THE_INPUT = (
    *(r"linear_qkv\.", r"\.q_layernorm\.", r"\.k_layernorm\.", r"pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_"),
    *(r"router\.", r"mlp\.experts\.", r"mlp\.linear_fc1\.", r"mlp\.linear_fc2\."),
)
# A layer's modules under the local spec, and under Transformer Engine's.
_ORDERS = ((_INPUT_NORM, r"linear_proj\.", *_AFTER_THE_INPUT), (r"linear_proj\.", _INPUT_NORM, *_AFTER_THE_INPUT))
_Position = tuple[float, int, bool]


class Chunk(NamedTuple):
    name: str
    box: Box


class _Slot(NamedTuple):
    holder: str
    start: int
    fitting: list[Chunk]


class Unbucketing:
    def __init__(self, weights: Store, chunks: Sequence[Chunk], masters: Store, origin: object) -> None:
        self._weights, self._masters, self._origin = weights, masters, origin
        self._by_start: dict[tuple[DType, bytes], list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            first = self._values(chunk, 0, min(_FIRST, volume(chunk.box)))
            self._by_start[weights.tensors[chunk.name].dtype, first.tobytes()].append(chunk)
        self._kinds = {(dtype, len(bits) // dtype.itemsize) for dtype, bits in self._by_start}

    def pieces(self, cuts: Mapping[str, set[int]], padding: set[Chunk]) -> list[Piece]:
        """`cuts` has, for each bucket of masters, where its own chunks end. `padding` need not be told apart."""
        buffers = defaultdict(list)
        for match in filter(None, map(BUCKET.fullmatch, cuts)):
            buffers[int(match["rank"]), match["buffer"]].append((int(match["bucket"]), match[0]))
        found: dict[Chunk, Piece] = {}
        for (rank, _), buckets in sorted(buffers.items()):
            slots = [slot for _, name in sorted(buckets) for slot in self._slots(name, cuts[name])]
            slots = [slot for slot in slots if not padding.issuperset(slot.fitting)]
            for slot, chunk in zip(slots, self._settled(slots, rank), strict=True):
                found.setdefault(chunk, Piece(*chunk, slot.holder.removesuffix("param") + "{}", slot.start))
        return list(found.values())

    def _slots(self, bucket: str, cuts: set[int]) -> Iterator[_Slot]:
        at, (length,) = 0, self._masters.tensors[bucket].shape
        while at < length:
            aligned = at + -at % _ALIGNMENT  # A parameter starts there, and its next part follows at once.
            starts = dict.fromkeys((aligned, at) if at in cuts else (at,))
            slot = next((_Slot(bucket, s, own) for s in starts if (own := self._fitting(bucket, s, cuts))), None)
            if slot is None and aligned >= length:
                return
            if slot is None:
                raise BridgeError(
                    f"The optimizer state in {self._origin} is corrupt: the masters at {at:,} of {bucket} round to "
                    f"no weight. Its files may be of different saves. {WEIGHTS_ALONE}"
                )
            yield slot
            at = slot.start + volume(slot.fitting[0].box)

    def _fitting(self, bucket: str, start: int, cuts: set[int]) -> list[Chunk]:
        """The chunks that may lie here. Of several sizes, the least that ends where a chunk of the bucket does."""
        room = self._masters.tensors[bucket].shape[0] - start
        if room <= 0:
            return []
        first = self._masters.read(bucket, (span_at(start, min(_FIRST, room)),))
        keys = (
            (dtype, rounded_to(first[:count], dtype, bucket).tobytes()) for dtype, count in self._kinds if count <= room
        )
        chunks = [chunk for key in keys for chunk in self._by_start.get(key, ()) if volume(chunk.box) <= room]
        if len(chunks) > 1:
            chunks = [chunk for chunk in chunks if self._has_the_values(chunk, bucket, start)]
        best = min((volume(chunk.box) for chunk in chunks), key=lambda n: (start + n not in cuts, n), default=0)
        return [chunk for chunk in chunks if volume(chunk.box) == best]

    def _has_the_values(self, chunk: Chunk, bucket: str, start: int) -> bool:
        """Judged by both ends. All of them are compared when they are copied."""
        size, dtype = volume(chunk.box), self._weights.tensors[chunk.name].dtype
        count = min(size, _SAMPLE)
        return all(
            np.array_equal(
                self._values(chunk, at, at + count),
                rounded_to(self._masters.read(bucket, (span_at(start + at, count),)), dtype, chunk.name),
            )
            for at in {0, size - count}
        )

    def _values(self, chunk: Chunk, start: int, stop: int) -> np.ndarray:
        parts = flat_range(shape_of(chunk.box), start, stop)
        boxes = (tuple(own[at.start : at.stop] for own, at in zip(chunk.box, part, strict=True)) for part in parts)
        return np.concatenate([self._weights.read(chunk.name, box).reshape(-1) for box in boxes])

    def _settled(self, slots: Sequence[_Slot], rank: int) -> list[Chunk]:
        """One chunk for each slot. Ties need an order that all others follow, and no second one that would too."""
        choices = [_of_this_rank(slot.fitting, rank) for slot in slots]
        if all(len(own) == 1 for own in choices):
            return [own[0] for own in choices]
        results = {tuple(result) for order in _ORDERS if (result := _in_order(choices, order))}
        if len(results) != 1:
            tied = dict.fromkeys(chunk.name for own in choices if len(own) > 1 for chunk in own)
            raise BridgeError(
                f"{self._origin} does not tell which of its optimizer state belongs to which of {some_of(tied)}, whose "
                f"weights are equal. Save the run again with --dist-ckpt-optim-fully-reshardable. {WEIGHTS_ALONE}"
            )
        return list(results.pop())


def _of_this_rank(chunks: Sequence[Chunk], rank: int) -> list[Chunk]:
    """Of equal shards of a QKV bias, this rank's. The tensor-parallel rank counts fastest."""
    shards = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: [span.start for span in chunk.box]):
        shards[chunk.name, _layer_of(chunk)].append(chunk)
    return [
        chunk
        for (name, _), own in shards.items()
        for chunk in ([own[rank % len(own)]] if name.endswith("linear_qkv.bias") else own)
    ]


def _layer_of(chunk: Chunk) -> float | None:
    if "mtp." in chunk.name:
        return None
    if found := re.search(r"decoder\.layers\.(\d+\.)?", chunk.name):
        return int(found[1][:-1]) if found[1] else chunk.box[0].start
    return -1 if "embedding." in chunk.name else float("inf") if "final_" in chunk.name else None


def _position(chunk: Chunk, order: Sequence[str]) -> _Position | None:
    layer = _layer_of(chunk)
    if layer in (-1, float("inf")):
        return layer, 0, chunk.name.endswith("bias")
    module = next((index for index, pattern in enumerate(order) if re.search(pattern, chunk.name)), None)
    is_bias = chunk.name.endswith("bias") and ".experts." not in chunk.name
    return None if layer is None or module is None else (layer, module, is_bias)


def _in_order(choices: Sequence[Sequence[Chunk]], order: Sequence[str]) -> list[Chunk] | None:
    """The one way to choose so that the model's order runs backwards through the buffer, if there is just one."""
    placed = [
        (at, position) for at, own in enumerate(choices) if len(own) == 1 and (position := _position(own[0], order))
    ]
    if any(later > earlier for (_, earlier), (_, later) in pairwise(placed)):
        return None
    chosen = [own[0] for own in choices]
    low, high = (-2.0, 0, False), (float("inf"), 1, False)
    for (start, above), (stop, below) in pairwise([(-1, high), *placed, (len(choices), low)]):
        tied = [at for at in range(start + 1, stop) if len(choices[at]) > 1]
        positions = {chunk: _position(chunk, order) for at in tied for chunk in choices[at]}
        if None in positions.values():
            return None
        between = sorted(((p, c) for c, p in positions.items() if p and below < p < above), key=lambda pair: pair[0])
        # At a stage's two ends, other stages' layers lie between too.
        between = _of_this_stage(between, placed, start < 0, stop == len(choices), len(tied))
        if len(between) != len(tied) or len({position for position, _ in between}) < len(tied):
            return None
        for at, (_, chunk) in zip(tied, reversed(between), strict=True):
            if chunk not in choices[at]:
                return None
            chosen[at] = chunk
    return chosen


def _of_this_stage(
    between: list[tuple[_Position, Chunk]], placed: Sequence[object], is_first: bool, is_last: bool, count: int
) -> list[tuple[_Position, Chunk]]:
    """Those next to the nearest settled chunk, since a stage's layers follow one another."""
    if not placed or not count:
        return between
    return between[:count] if is_first else between[-count:] if is_last else between

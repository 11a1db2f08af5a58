"""Tensors that lie in files as uncompressed chunks, as they do in every format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.checksum import Checksum
from mcore_bridge.formats.files import COPY_AGAIN
from mcore_bridge.mapping.boxes import Box, Shape, describe, find_tiling_fault, positions, recent_indexes
from mcore_bridge.mapping.store import BLOCK_BYTES, Store, TensorInfo, part_of
from mcore_bridge.storage.reading import Extent, OpenFile, opened


class Location(NamedTuple):
    path: Path
    offset: int  # of the first element, in bytes
    strides: Shape  # in elements
    checksum: Checksum | None = None


class Framed(ABC):
    """Stands for the location of a chunk that lies between a header and a trailer, which must be read to find it."""

    __slots__ = ()

    @abstractmethod
    def __call__(self) -> Location: ...

    @abstractmethod
    def expected(self) -> tuple[Location, Sequence[Extent]]:
        """Where it probably is, and what a call would read to make sure."""


# A function is for formats in which finding the bytes costs a read.
Chunk = tuple[Box, Location | Callable[[], Location]]


@lru_cache(maxsize=256)
def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class ChunkStore(Store):
    """Tensors whose chunks lie in files. It can only be made if the chunks tile each tensor."""

    def __init__(
        self, tensors: Mapping[str, TensorInfo], chunks: Mapping[str, Sequence[Chunk]], origin: object
    ) -> None:
        self.tensors = tensors
        self._index = recent_indexes(lambda name: [(chunk[0], chunk) for chunk in chunks[name]])
        for name, info in tensors.items():
            _require_whole(name, info.shape, [box for box, _ in chunks[name]], origin)

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        for shared, (chunk_box, place) in self._index(name).overlaps(box):
            location = place() if callable(place) else place
            offset, steps = _addressed(location, shared, chunk_box, out.itemsize)
            _read_strided(opened(location.path), location, offset, steps, part_of(out, shared, box))

    def extents(self, name: str, box: Box) -> Iterator[Extent]:
        """The stretches of files that hold a box, each from its first value to its last."""
        itemsize = self.tensors[name].dtype.itemsize
        for shared, (chunk_box, place) in self._index(name).overlaps(box):
            if isinstance(place, Framed):
                location, frame = place.expected()
                yield from frame
            else:
                location = place() if callable(place) else place
            offset, steps = _addressed(location, shared, chunk_box, itemsize)
            reach = sum((len(span) - 1) * step for span, step in zip(shared, steps, strict=True))
            yield Extent(location.path, offset, offset + reach + itemsize)


def _addressed(location: Location, part: Box, chunk: Box, itemsize: int) -> tuple[int, list[int]]:
    """Where a part of a chunk starts in the file, and how many bytes a move along each axis skips."""
    offset, steps = location.offset, []
    for within, stride in zip(positions(part, chunk), location.strides, strict=True):
        offset += within.start * stride * itemsize
        steps.append(within.step * stride * itemsize)
    return offset, steps


def _require_whole(name: str, shape: Shape, boxes: Sequence[Box], origin: object) -> None:
    for box in boxes:
        if len(box) != len(shape) or any(r and r[-1] >= size for r, size in zip(box, shape, strict=True)):
            raise BridgeError(f"{origin}: the chunk {name}{describe(box)} lies outside its tensor. {COPY_AGAIN}")
    if fault := find_tiling_fault(boxes, shape):
        box, count = fault
        problem = f"lies in {count} chunks" if count else "is missing: no chunk holds it"
        raise BridgeError(
            f"{origin}: {name}{describe(box)} {problem}. The save was not complete; use another checkpoint."
        )


def _read_strided(file: OpenFile, location: Location, offset: int, steps: Sequence[int], out: np.ndarray) -> None:
    """Fill `out` from the file, in which a move along each axis skips `steps` bytes."""
    moving = [axis for axis, size in enumerate(out.shape) if size > 1]
    if out.flags.c_contiguous and all(steps[axis] == out.strides[axis] for axis in moving):
        _read_exactly(file, location, offset, out.reshape(-1).view(np.uint8).data)
        return
    span = out.itemsize + sum((out.shape[axis] - 1) * steps[axis] for axis in moving)
    outer = max(moving, key=steps.__getitem__)
    inner_span = span - (out.shape[outer] - 1) * steps[outer]
    if steps[outer] - inner_span > file.cheap_gap:
        count = 1
    elif span > BLOCK_BYTES:
        count = max((BLOCK_BYTES - inner_span) // steps[outer] + 1, 1)
    else:
        scratch = np.empty(span, np.uint8)
        _read_exactly(file, location, offset, scratch.data)
        out[...] = np.ndarray(out.shape, out.dtype, scratch, strides=steps)
        return
    for start in range(0, out.shape[outer], count):
        part = out[(slice(None),) * outer + (slice(start, start + count),)]
        _read_strided(file, location, offset + start * steps[outer], steps, part)


def _read_exactly(file: OpenFile, location: Location, offset: int, buffer: memoryview) -> None:
    if file.read_into(offset, buffer) < len(buffer):
        raise BridgeError(f"{location.path} is truncated: it ends before byte {offset + len(buffer):,}. {COPY_AGAIN}")
    if location.checksum:
        location.checksum.see(offset, buffer)

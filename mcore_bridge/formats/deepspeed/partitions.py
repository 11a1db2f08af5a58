"""Tensors that were flattened and then cut, without regard to their rows."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mcore_bridge.formats.chunks import Chunk, ChunkStore, Location, row_major
from mcore_bridge.mapping.boxes import Box, flat_range, volume
from mcore_bridge.mapping.store import Read, Store, TensorInfo


class Run(NamedTuple):
    """Elements that follow one another in a file."""

    location: Location
    length: int
    itemsize: int

    @classmethod
    def of(cls, info: TensorInfo, location: Location) -> "Run":
        steps = zip(info.shape, location.strides, row_major(info.shape), strict=True)
        if info.nbytes and any(size > 1 and stride != dense for size, stride, dense in steps):
            raise ValueError("a partition is not contiguous")
        return cls(location, math.prod(info.shape), info.dtype.itemsize)

    def part(self, start: int, length: int) -> "Run":
        location = self.location._replace(offset=self.location.offset + start * self.itemsize)
        return Run(location, length, self.itemsize)


class Vector:
    """Runs, end to end."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)
        self._starts = [0, *itertools.accumulate(run.length for run in self._runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    def cut(self, start: int, length: int) -> Iterator[Run]:
        stop = start + length
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            taken = min(stop, self._starts[index + 1]) - start
            yield self._runs[index].part(start - self._starts[index], taken)
            start += taken


class FlatTensor(NamedTuple):
    info: TensorInfo
    runs: Callable[[], Iterable[Run]]  # What they hold past the tensor's end is padding.


class FlatStore(Store):
    """Tensors that lie in ranks' flat vectors.

    Lists a tensor's chunks only while it is read: a thousand ranks make millions of them.
    """

    def __init__(self, tensors: Mapping[str, FlatTensor], origin: object) -> None:
        self.tensors = {name: tensor.info for name, tensor in tensors.items()}

        @lru_cache(maxsize=32)
        def store_of(name: str) -> ChunkStore:
            return ChunkStore({name: tensors[name].info}, {name: list(_chunks(tensors[name]))}, origin)

        self._store_of = store_of

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._store_of(name), name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        self._store_of(name).read_into(name, box, out)


def _chunks(tensor: FlatTensor) -> Iterator[Chunk]:
    shape, done = tensor.info.shape, 0
    size, strides = math.prod(shape), row_major(shape)
    for run in tensor.runs():
        first = done
        for box in flat_range(shape, done, min(done + run.length, size)):
            yield box, run.part(done - first, volume(box)).location._replace(strides=strides)
            done += volume(box)

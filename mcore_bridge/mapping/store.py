"""The one interface to every checkpoint: named tensors from which any box can be read."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from mcore_bridge.mapping.boxes import Box, Shape, intersect, positions, shape_of, split, whole
from mcore_bridge.mapping.dtypes import FLOAT32, DType

# Large enough for network file systems, small enough to stay in a processor's cache.
BLOCK_BYTES = 4 << 20
# Set while a job only looks at a model whose weights it has not downloaded.
copies_are_trusted = ContextVar("copies_are_trusted", default=False)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self, box: Box | None = None) -> Iterator[Box]:
        """The tensor, or a box of it, in pieces that are cheap to hold."""
        return split(whole(self.shape) if box is None else box, BLOCK_BYTES // self.dtype.itemsize)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Store(ABC):
    """Named tensors, from which any box can be read.

    Values travel as bits, in arrays of their dtype's `carrier`, so that a copy cannot alter them.
    """

    tensors: Mapping[str, TensorInfo]

    @abstractmethod
    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        """Fill `out`, which has the box's shape and any strides. Safe to call from several threads."""

    def sources(self, name: str, box: Box) -> "Iterable[Read]":
        """About what `read_into` reads of other stores, so that it can be fetched ahead. No result depends on it."""
        return ()

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        info = self.tensors[name]
        box = whole(info.shape) if box is None else box
        out = np.empty(shape_of(box), info.dtype.carrier)
        self.read_into(name, box, out)
        return out


Read = tuple[Store, str, Box]


class FirstRows(Store):
    """Another store, with the named tensors cut off after their first `rows`."""

    def __init__(self, source: Store, names: Container[str], rows: int) -> None:
        self._source = source
        self.tensors = {
            name: TensorInfo((rows, *info.shape[1:]), info.dtype) if name in names else info
            for name, info in source.tensors.items()
        }

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._source, name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        self._source.read_into(name, box, out)


class ResizedStore(FirstRows):
    """As `FirstRows`, but a tensor may also gain rows, which are zeros."""

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        held = self._source.tensors[name]
        if held == self.tensors[name]:
            self._source.read_into(name, box, out)
            return
        out[...] = 0
        if old := intersect(box, whole(held.shape)):
            self._source.read_into(name, old, part_of(out, old, box))


class RenamedStore(Store):
    """Some of another store's tensors. `names` maps each name here to the name there."""

    def __init__(self, source: Store, names: Mapping[str, str]) -> None:
        self._source, self._names = source, names
        self.tensors = {name: source.tensors[original] for name, original in names.items()}

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._source, self._names[name], box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        self._source.read_into(self._names[name], box, out)


class JoinedStore(Store):
    """The tensors of several stores. Where two have a name, the later one's tensor is used."""

    def __init__(self, *stores: Store) -> None:
        self._owners = {name: store for store in stores for name in store.tensors}
        self.tensors = {name: store.tensors[name] for name, store in self._owners.items()}

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._owners[name], name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        self._owners[name].read_into(name, box, out)


class ZeroStore(Store):
    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self.tensors = tensors

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        out[...] = 0


def part_of(array: np.ndarray, part: Box, box: Box) -> np.ndarray:
    """The view of `part` in an array that holds `box`."""
    return array[positions(part, box)] if box else array


def total_bytes(tensors: Mapping[str, TensorInfo]) -> int:
    return sum(info.nbytes for info in tensors.values())


def main_dtype(tensors: Mapping[str, TensorInfo]) -> DType:
    """The floating-point dtype that most elements have."""
    elements: Counter[DType] = Counter()
    for info in tensors.values():
        if info.dtype.is_float:
            elements[info.dtype] += math.prod(info.shape)
    return elements.most_common(1)[0][0] if elements else FLOAT32


def same_bits(store: Store, name: str, other: str) -> bool:
    info = store.tensors[name]
    blocks = () if copies_are_trusted.get() else info.blocks()
    return info == store.tensors[other] and all(
        np.array_equal(store.read(name, block), store.read(other, block)) for block in blocks
    )

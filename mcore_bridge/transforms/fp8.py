"""Block-wise FP8 as an output: e4m3 values, and for each block of a matrix a scale that they are multiplied by."""

import itertools
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, intersect, starting
from mcore_bridge.mapping.dtypes import BFLOAT16, E4M3, FLOAT32, DType
from mcore_bridge.mapping.store import Read, Store, TensorInfo, part_of
from mcore_bridge.transforms.dequantise import blocks_of, grid_of
from mcore_bridge.transforms.floats import decode, narrow_magnitudes, scratch

LARGEST = 448.0
SCALE = "_scale_inv"
BLOCK = (128, 128)

_READ_ELEMENTS = 1 << 19  # at least, so that a narrow matrix is not read in slivers
_KEPT_BYTES = 64 << 20
_TILE_COLUMNS, _ROWS_IN_CACHE = 4096, 32
# In bfloat16: the bits of the highest exponent, and how many exponents below a block's largest value all rounds to 0.
_TOP_EXPONENT, _REACH = 254 << 7, 21
_LEAST_FOR_TABLES = 2.0 ** (_REACH + 1 - 126)


def require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise BridgeError(f"{name} holds a value that is not finite, so it cannot be quantised.")


def scales_for(largest: Any, library: Any) -> Any:
    """Each block's scale, from its largest magnitude in float32. `library` is numpy or torch.

    It is 1 for a block of zeros, and for one so close to them that its scale would round to zero.
    """
    scales = largest / library.full_like(largest, LARGEST)  # On a GPU, dividing by a plain number rounds twice.
    return library.where(scales > 0, scales, library.ones_like(scales))


@dataclass
class _Stretch:
    """Some whole bands of blocks. The first reader quantises them, and they are dropped once all have been read."""

    unread: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    codes: np.ndarray | None = None


class Fp8Target(Store):
    """The `chosen` matrices in FP8, each followed by its scales.

    Each source value is read once if the scales are asked for after the matrices. Any other order is only slower.
    """

    def __init__(self, source: Store, chosen: Collection[str]) -> None:
        self._source, self._chosen = source, chosen
        self._stretches: dict[tuple[str, int], _Stretch] = {}
        self._scales: dict[tuple[str, int], np.ndarray] = {}
        self._lock = threading.Lock()
        self.tensors = tensors = {}
        for name, info in source.tensors.items():
            tensors[name] = TensorInfo(info.shape, E4M3) if name in chosen else info
            if name in chosen:
                tensors[name + SCALE] = TensorInfo(grid_of(info.shape, BLOCK), FLOAT32)

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        if (plain := name.removesuffix(SCALE)) not in self._chosen:
            return [(self._source, name, box)]
        held = self._stretches if name == plain else self._scales
        wanted = (rows for rows in self._stretches_for(name, box) if (plain, rows.start) not in held)
        return [(self._source, plain, starting((rows,), self._source.tensors[plain].shape)) for rows in wanted]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if (plain := name.removesuffix(SCALE)) not in self._chosen:
            self._source.read_into(name, box, out)
            return
        for rows in self._stretches_for(name, box):
            covered = (rows if name == plain else blocks_of(rows, BLOCK[0])), range(self.tensors[name].shape[1])
            if (shared := intersect(covered, box)) is None:
                continue
            target = part_of(out, shared, box)
            if name != plain:
                target[...] = part_of(self._scales_of(plain, rows, shared == covered), shared, covered)
            elif shared == covered:
                self._quantise(name, rows, target)
            else:
                target[...] = part_of(self._codes_of(name, rows, target.size), shared, covered)

    def _stretches_for(self, name: str, box: Box) -> Iterator[range]:
        """The rows of each stretch that a box of a matrix, or of its scales, lies in."""
        height, width = self._source.tensors[name.removesuffix(SCALE)].shape
        bands = -(-_READ_ELEMENTS // (BLOCK[0] * max(width, 1)))
        for index in blocks_of(box[0], bands * (BLOCK[0] if name in self._chosen else 1)) if all(box) else ():
            yield range(index * bands * BLOCK[0], min((index + 1) * bands * BLOCK[0], height))

    def _codes_of(self, name: str, rows: range, taken: int) -> np.ndarray:
        """A stretch that several reads share, since they cut through it."""
        shape = len(rows), self.tensors[name].shape[1]
        with self._lock:
            stretch = self._stretches.setdefault((name, rows.start), _Stretch(shape[0] * shape[1]))
            stretch.unread -= taken
            if stretch.unread <= 0:
                del self._stretches[name, rows.start]
            while len(self._stretches) * shape[0] * shape[1] > _KEPT_BYTES:  # A resumed run leaves some unread.
                del self._stretches[next(iter(self._stretches))]
        with stretch.lock:
            if stretch.codes is None:
                self._quantise(name, rows, codes := np.empty(shape, np.uint8))
                stretch.codes = codes
            return stretch.codes

    def _scales_of(self, name: str, rows: range, is_last_use: bool) -> np.ndarray:
        if (scales := self._scales.get((name, rows.start))) is None:
            scales = self._quantise(name, rows, None)
        if is_last_use:
            self._scales.pop((name, rows.start), None)
        return scales.view(np.uint32)

    def _quantise(self, name: str, rows: range, out: np.ndarray | None) -> np.ndarray:
        """Fill `out` with a stretch's codes, and keep its scales until they are read."""
        info = self._source.tensors[name]
        bits = self._source.read(name, (rows, range(info.shape[1])))
        scales = np.empty(grid_of(bits.shape, BLOCK), np.float32)
        width = _TILE_COLUMNS
        for top, left in itertools.product(range(0, len(rows), BLOCK[0]), range(0, bits.shape[1], width)):
            tile = slice(top, top + BLOCK[0]), slice(left, left + width)
            grid = top // BLOCK[0], slice(left // BLOCK[1], (left + width) // BLOCK[1])
            scales[grid] = _quantise_band(bits[tile], info.dtype, None if out is None else out[tile], name)
        self._scales[name, rows.start] = scales
        return scales


def _quantise_band(bits: np.ndarray, dtype: DType, out: np.ndarray | None, name: str) -> np.ndarray:
    """The scales of one row of blocks, whose codes go into `out`."""
    if dtype != BFLOAT16:
        bits = decode(bits, dtype).view(np.uint32)
    sign_bit = 8 * bits.itemsize - 1
    magnitudes = bits & bits.dtype.type((1 << sign_bit) - 1)  # They are in the same order as their bits.
    held = BFLOAT16 if dtype == BFLOAT16 else FLOAT32
    largest = decode(np.maximum.reduceat(magnitudes.max(axis=0), range(0, bits.shape[1], BLOCK[1])), held)
    require_finite(largest, name)
    scales = np.asarray(scales_for(largest, np))
    if out is not None and dtype == BFLOAT16 and largest.min() >= _LEAST_FOR_TABLES:
        _look_up(bits, largest, out)
    elif out is not None:
        _compute(bits, np.repeat(scales, BLOCK[1])[: bits.shape[1]], out)
    return scales


def _compute(bits: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    """The codes of bfloat16 or float32 bits, with a scale for each column."""
    sign_bit = 8 * bits.itemsize - 1
    scaled = decode(bits & bits.dtype.type((1 << sign_bit) - 1), BFLOAT16 if bits.itemsize == 2 else FLOAT32)
    scaled /= scales
    if scales.min() < np.finfo(np.float32).tiny:  # Such a scale is so coarse that a value may exceed the largest.
        np.minimum(scaled, LARGEST, out=scaled)
    signs = (bits >> sign_bit - 7).astype(np.uint8)
    signs &= 0x80
    np.bitwise_or(narrow_magnitudes(scaled.view(np.uint32), 3, -6).astype(np.uint8), signs, out=out)


def _look_up(bits: np.ndarray, largest: np.ndarray, out: np.ndarray) -> None:
    """The same codes for bfloat16, in half the time.

    A power of two changes no code. So each block is moved up to the highest exponent, where only the 7 fraction bits
    of its largest value tell one table of codes from another.
    """
    peaks = (largest.view(np.uint32) >> 16).astype(np.intp)
    offsets = ((peaks & 0x7F) << 16) + _TOP_EXPONENT - (peaks & 0x7F80)
    row = np.repeat(offsets, BLOCK[1])[: bits.shape[1]]
    for top in range(0, len(bits), _ROWS_IN_CACHE):
        part = bits[top : top + _ROWS_IN_CACHE]
        places = np.add(part, row, out=scratch("places", part.shape, np.intp))
        out[top : top + _ROWS_IN_CACHE] = _tables().take(places, mode="wrap")


@cache
def _tables() -> np.ndarray:
    """For each fraction of a block's largest value, the code of every bfloat16 that is near enough to have one."""
    tables, near = np.zeros((128, 2, 1 << 15), np.uint8), slice(_TOP_EXPONENT - (_REACH << 7), _TOP_EXPONENT + 128)
    bits = np.arange(1 << 15, dtype=np.uint16)[near]
    scales = scales_for(decode(bits[-128:], BFLOAT16), np)
    _compute(np.tile(bits, (128, 1)), scales[:, None], tables[:, 0, near])
    tables[:, 1] = tables[:, 0] | 0x80
    return tables.reshape(-1)

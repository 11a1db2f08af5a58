"""Quantised matrices as plain ones. In every scheme, a value is that of its code, times the scale of its block."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, Shape, shape_of, split, starting, whole
from mcore_bridge.mapping.dtypes import E4M3, E8M0, FLOAT32, DType
from mcore_bridge.mapping.store import Read, Store, TensorInfo, part_of
from mcore_bridge.transforms.floats import decode, encode, rounded

Axis = TypeVar("Axis")
_Restore = Callable[[np.ndarray, slice, np.ndarray], None]  # from the codes of some rows of a part, into an array

_PART_ELEMENTS = 1 << 21  # read at once
_STEP_ELEMENTS = 1 << 17  # computed at once, within the processor's cache
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_BYTES = np.arange(256, dtype=np.uint8)


class Codes:
    """What each code of four or eight bits stands for. Of two codes in a byte, the low one comes first."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.float32)
        self.per_byte = 2 if len(values) == 16 else 1

    def by_byte(self, table: np.ndarray) -> np.ndarray:
        """From an entry for each code to one for each byte, in which a pair is one wider element."""
        if self.per_byte == 1:
            return table
        pairs = table.take(np.stack([_BYTES & 15, _BYTES >> 4], axis=1).reshape(-1), axis=-1)
        return pairs.view(f"u{2 * table.itemsize}")


FP8 = Codes(decode(_BYTES, E4M3))
FP4 = Codes(np.concatenate([_E2M1, -_E2M1]))
INT8 = Codes(_BYTES.view(np.int8))
PACKED_INTEGERS = {bits: Codes(np.arange(1 << bits) - (1 << bits - 1)) for bits in (4, 8)}


@dataclass(frozen=True, slots=True)
class Coded:
    """The tensors that hold one matrix or a stack of them, and how the library that wrote them rounds."""

    codes: str
    meaning: Codes
    shape: Shape
    scales: str  # in uint8, they are powers of two
    block: Shape  # the rows and columns that share a scale
    zero_points: str | None = None  # in int32, they are packed like the codes, but down the rows
    column_groups: str | None = None  # each column's block, where those are not in order
    factor: str | None = None  # one number by which all scales are multiplied
    divisor: str | None = None
    scales_in: DType = FLOAT32
    products_in: DType = FLOAT32
    transposed: bool = False  # the plain tensor has the last two axes of `shape` swapped
    recorded_shape: str | None = None

    @property
    def grid(self) -> Shape:
        return grid_of(self.shape, self.block)

    @property
    def parts(self) -> list[str]:
        optional = self.zero_points, self.column_groups, self.factor, self.divisor, self.recorded_shape
        return [self.codes, self.scales, *filter(None, optional)]


def grid_of(shape: Shape, block: Shape) -> Shape:
    """The number of blocks along each axis. The blocks at the edges may be partial."""
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))


def blocks_of(span: range, side: int) -> range:
    return range(span[0] // side, span[-1] // side + 1)


class Dequantised(Store):
    """Another store with each of the `coded` tensors in `dtype`, in the place of its parts."""

    def __init__(self, stored: Store, coded: Mapping[str, Coded], dtype: DType) -> None:
        self._stored, self._coded = stored, coded
        plain = {one.codes: name for name, one in coded.items()}
        parts = {part for one in coded.values() for part in one.parts}
        self.tensors = tensors = {}
        for name, info in stored.tensors.items():
            if name in plain:
                one = coded[plain[name]]
                tensors[plain[name]] = TensorInfo(_swapped(one.shape) if one.transposed else one.shape, dtype)
            elif name not in parts:
                tensors[name] = info

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        if (coded := self._coded.get(name)) is None:
            return [(self._stored, name, box)]
        *outer, rows, _ = _swapped(box) if coded.transposed else box
        bands = {coded.codes: rows, coded.scales: blocks_of(rows, coded.block[0])}
        starts = {part: (*outer, bands[part]) if part in bands else () for part in coded.parts}
        return [
            (self._stored, part, starting(start, self._stored.tensors[part].shape)) for part, start in starts.items()
        ]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if (coded := self._coded.get(name)) is None:
            self._stored.read_into(name, box, out)
            return
        if coded.transposed:
            box, out = _swapped(box), out.swapaxes(-1, -2)
        for at in np.ndindex(out.shape[:-2]):
            outer = tuple(span[index : index + 1] for span, index in zip(box, at, strict=False))
            for rows, columns in split(box[-2:], _PART_ELEMENTS):
                part = _Part(self._stored, name, coded, self.tensors[name].dtype, outer, rows, columns)
                part.fill(part_of(out[at], (rows, columns), box[-2:]))


def _swapped(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


class _Part:
    """Some rows of one matrix, widened to whole runs of columns that share a scale."""

    def __init__(
        self, stored: Store, name: str, coded: Coded, dtype: DType, outer: Box, rows: range, columns: range
    ) -> None:
        self._stored, self._name, self._coded, self._dtype, self._outer = stored, name, coded, dtype, outer
        self._rows, self._wanted, (height, width) = rows, columns, coded.block
        info = stored.tensors[coded.codes]
        self._per_element = math.prod(info.shape[len(coded.shape) :]) * info.dtype.itemsize * coded.meaning.per_byte
        in_one = len(blocks_of(columns, width)) == 1
        unit = self._per_element if in_one else math.lcm(width, self._per_element)
        units = blocks_of(columns, unit)
        self._columns = range(units.start * unit, units.stop * unit)
        if coded.column_groups:
            groups = stored.read(coded.column_groups).view(np.int32).take(self._columns, mode="clip")
            if not 0 <= groups.min() <= groups.max() < coded.grid[-1]:
                raise BridgeError(f"{coded.column_groups} names groups that have no scale. Quantise the model again.")
        else:
            groups = np.array([columns[0]] if in_one else self._columns[::width]) // width
            groups = groups.clip(max=coded.grid[-1] - 1)
        self._grid = blocks_of(rows, height), range(groups.min(), groups.max() + 1)
        self._bands = np.arange(rows.start, rows.stop, rows.step) // height - self._grid[0].start
        self._groups = groups - groups.min()
        self._groups_in_order = np.array_equal(self._groups, np.arange(len(groups)))

    def fill(self, out: np.ndarray) -> None:
        codes, bits = self._read_codes(), self._read_grid(self._coded.scales, self._grid)
        restore = self._by_table(bits, codes.size) or self._by_arithmetic(bits)
        in_place = self._wanted == self._columns and out.flags.c_contiguous
        step = max(_STEP_ELEMENTS // len(self._columns), 1)
        for at in (slice(start, start + step) for start in range(0, len(codes), step)):
            count = len(codes[at])
            result = out[at] if in_place else np.empty((count, len(self._columns)), out.dtype)
            restore(codes[at], at, result)
            if not in_place:
                out[at] = part_of(result, (range(count), self._wanted), (range(count), self._columns))

    def _by_table(self, bits: np.ndarray, size: int) -> _Restore | None:
        """Where few scales serve many codes, each product is computed and rounded once, and then looked up."""
        meaning, zero_points = self._coded.meaning, self._zeros
        distinct, entries = _distinct(bits) if zero_points is None else _all(bits)
        if 2 * len(distinct) * len(meaning.values) > size * meaning.per_byte:
            return None
        values = meaning.values if zero_points is None else meaning.values - zero_points.reshape(-1, 1)
        table = np.empty((len(distinct), len(meaning.values)), self._dtype.carrier)
        self._round(self._scales(distinct)[:, None] * values, table)
        whole_bytes = len(self._columns) // len(self._groups) % meaning.per_byte == 0
        if by_byte := meaning.per_byte == 1 or (whole_bytes and len(distinct) * 256 <= size):
            table = meaning.by_byte(table)
        first_entries = (entries * table.shape[1]).astype(np.min_scalar_type(table.size))

        def restore(codes: np.ndarray, rows: slice, out: np.ndarray) -> None:
            runs = (codes if by_byte else _nibbles(codes)).reshape(len(codes), len(self._groups), -1)
            index = runs + self._of_runs(first_entries, rows)
            table.take(index.reshape(len(codes), -1), out=out.view(table.dtype), mode="wrap")

        return restore

    def _by_arithmetic(self, bits: np.ndarray) -> _Restore:
        meaning, scales, zero_points = self._coded.meaning, self._scales(bits), self._zeros
        table = meaning.by_byte(meaning.values)

        def restore(codes: np.ndarray, rows: slice, out: np.ndarray) -> None:
            values = table.take(codes, mode="wrap").view(np.float32).reshape(len(codes), len(self._groups), -1)
            if zero_points is not None:
                values -= self._of_runs(zero_points, rows)
            values *= self._of_runs(scales, rows)
            self._round(values.reshape(len(codes), -1), out)

        return restore

    def _of_runs(self, grid: np.ndarray, rows: slice) -> np.ndarray:
        """The entry of each run of columns in these rows."""
        bands = grid.take(self._bands[rows], axis=0)
        return np.asarray(
            (bands if self._groups_in_order else bands.take(self._groups, axis=1, mode="wrap"))[..., None]
        )

    def _round(self, products: np.ndarray, out: np.ndarray) -> None:
        if self._coded.products_in != self._dtype:
            products = rounded(products, self._coded.products_in, self._name)
        encode(products, self._dtype, out, self._name)

    def _read_codes(self) -> np.ndarray:
        """As bytes, with zeros past the end of a row."""
        shape, axes = self._stored.tensors[self._coded.codes].shape, len(self._coded.shape)
        elements = range(shape[axes - 1])[
            self._columns.start // self._per_element : self._columns.stop // self._per_element
        ]
        codes = self._stored.read(self._coded.codes, (*self._outer, self._rows, elements, *whole(shape[axes:])))
        codes = codes.reshape(len(self._rows), -1).view(np.uint8)
        missing = len(self._columns) // self._coded.meaning.per_byte - codes.shape[1]
        return np.pad(codes, ((0, 0), (0, missing))) if missing else codes

    def _read_grid(self, name: str, part: Box) -> np.ndarray:
        """From a tensor with an entry for each block, whose shape may have more or fewer axes of one."""
        spans = (span for span, size in zip((*self._outer, *part), self._coded.grid, strict=True) if size > 1)
        box = tuple(next(spans) if size > 1 else range(1) for size in self._stored.tensors[name].shape)
        return self._stored.read(name, box).reshape(shape_of(part))

    def _scales(self, bits: np.ndarray) -> np.ndarray:
        coded, dtype = self._coded, self._stored.tensors[self._coded.scales].dtype
        scales = decode(bits, dtype if dtype.is_float else E8M0)
        if coded.factor:
            scales = scales * self._number(coded.factor)
        if coded.divisor:
            scales = scales / self._number(coded.divisor)
        return rounded(scales, coded.scales_in, coded.scales)

    def _number(self, name: str) -> np.ndarray:
        return decode(self._stored.read(name).reshape(1), self._stored.tensors[name].dtype)

    @cached_property
    def _zeros(self) -> np.ndarray | None:
        if (name := self._coded.zero_points) is None:
            return None
        dtype, meaning, (bands, groups) = self._stored.tensors[name].dtype, self._coded.meaning, self._grid
        if dtype.name != "int32":
            bits = self._read_grid(name, self._grid)
            return decode(bits, dtype) if dtype.is_float else np.asarray(INT8.values[bits])
        per_word = 4 * meaning.per_byte
        words = blocks_of(bands, per_word)
        by_group = np.ascontiguousarray(self._stored.read(name, (words, groups)).T).view(np.uint8)
        values = meaning.by_byte(meaning.values)[by_group].view(np.float32).T
        return np.ascontiguousarray(values[bands.start - words.start * per_word :][: len(bands)])


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """A byte for each code of four bits."""
    pairs = codes.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _all(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return bits.reshape(-1), np.arange(bits.size).reshape(bits.shape)


def _distinct(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scales that occur, and each block's place among them. Wide ones are all taken to differ."""
    if bits.itemsize > 2 or bits.size < 256:
        return _all(bits)
    wide = bits.astype(np.intp)
    distinct = np.flatnonzero(np.bincount(wide.reshape(-1)))
    places = np.empty(distinct[-1] + 1, np.intp)
    places[distinct] = np.arange(len(distinct))
    return distinct.astype(bits.dtype), places.take(wide, mode="wrap")

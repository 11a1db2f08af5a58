"""Block-wise FP8: e4m3 values, and for each block of a matrix a scale that they are multiplied by."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, Shape, intersect, split
from mcore_bridge.mapping.dtypes import DTYPES, FLOAT32, DType
from mcore_bridge.mapping.store import Store, TensorInfo, part_of
from mcore_bridge.transforms.floats import decode, encode

E4M3, LARGEST = DTYPES["float8_e4m3fn"], 448.0
SCALE = "_scale_inv"
BLOCK = (128, 128)

_STEP_ELEMENTS = 1 << 16  # Their indices stay in the processor's cache.
_BLOCKS_AT_ONCE = 16


def grid_of(shape: Shape, block: Shape) -> Shape:
    """The number of blocks along each axis. The blocks at the edges may be partial."""
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))


def require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise BridgeError(f"{name} holds a value that is not finite, so it cannot be quantised.")


def scales_for(largest: Any, library: Any) -> Any:
    """Each block's scale, from its largest magnitude in float32. `library` is numpy or torch.

    It is 1 for a block of zeros, and for one so close to them that its scale would round to zero.
    """
    scales = largest / library.full_like(largest, LARGEST)  # On a GPU, dividing by a plain number rounds twice.
    return library.where(scales > 0, scales, library.ones_like(scales))


def _blocks(span: range, side: int) -> range:
    return range(span[0] // side, span[-1] // side + 1)


class Fp8Source(Store):
    """The weights in `dtype`, without their scales."""

    def __init__(self, stored: Store, block: Shape, dtype: DType, origin: object) -> None:
        self._stored, self._block = stored, block
        self._scaled = {name for name, info in stored.tensors.items() if info.dtype == E4M3}
        for name in self._scaled:
            shape, scales = stored.tensors[name].shape, stored.tensors.get(name + SCALE)
            if len(shape) < 2 or scales is None or scales.shape != grid_of(shape, block) or not scales.dtype.is_float:
                raise BridgeError(
                    f"{origin}: {name} is {stored.tensors[name]} in blocks of {list(block)}, but {name}{SCALE} is "
                    f"{scales or 'missing'}. Check weight_block_size in the config, and that the files are complete."
                )
        self.tensors = {
            name: TensorInfo(info.shape, dtype) if name in self._scaled else info
            for name, info in stored.tensors.items()
            if not (name.endswith(SCALE) and name.removesuffix(SCALE) in self._scaled)
        }

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name not in self._scaled:
            self._stored.read_into(name, box, out)
            return
        (height, width), dtype = self._block, self.tensors[name].dtype
        *outer, rows, columns = box
        grid = (*outer, _blocks(rows, height), _blocks(columns, width))
        scales = decode(self._stored.read(name + SCALE, grid), self._stored.tensors[name + SCALE].dtype)
        codes, all_codes = self._stored.read(name, box), decode(np.arange(256, dtype=np.uint8), E4M3)
        first_entry = (np.asarray(columns) // width - grid[-1].start) * 256
        # A block has only 256 values, so those are computed and rounded, and the rest is a look-up.
        table = np.empty((len(grid[-1]), 256), dtype.carrier)
        for index in np.ndindex(scales.shape[:-1]):
            band = grid[-2][index[-1]]
            if inside := intersect((range(band * height, (band + 1) * height),), (rows,)):
                encode(scales[index][:, None] * all_codes, dtype, table, name)
                source, target = codes[index[:-1]], out[index[:-1]]
                for (part,) in split(inside, max(_STEP_ELEMENTS // len(columns), 1)):
                    at = slice(rows.index(part[0]), rows.index(part[-1]) + 1)
                    table.take(source[at] + first_entry, out=target[at], mode="wrap")


class Fp8Target(Store):
    """The `chosen` matrices in FP8, each followed by its scales."""

    def __init__(self, source: Store, chosen: Collection[str]) -> None:
        self._source, self._chosen = source, chosen
        self.tensors = tensors = {}
        for name, info in source.tensors.items():
            tensors[name] = TensorInfo(info.shape, E4M3) if name in chosen else info
            if name in chosen:
                tensors[name + SCALE] = TensorInfo(grid_of(info.shape, BLOCK), FLOAT32)

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name in self._chosen:
            for _, covered, values, scales in self._quantise(name, tuple(map(_blocks, box, BLOCK))):
                if shared := intersect(covered, box):
                    scaled = values / np.repeat(scales, BLOCK[1], axis=1)[:, : values.shape[1]]
                    encode(
                        part_of(scaled.clip(-LARGEST, LARGEST), shared, covered), E4M3, part_of(out, shared, box), name
                    )
        elif name.removesuffix(SCALE) in self._chosen:
            for grid, _, _, scales in self._quantise(
                name.removesuffix(SCALE), tuple(range(r[0], r[-1] + 1) for r in box)
            ):
                if shared := intersect(grid, box):
                    part_of(out, shared, box)[...] = part_of(scales, shared, grid).view(np.uint32)
        else:
            self._source.read_into(name, box, out)

    def _quantise(self, name: str, grid: Box) -> Iterator[tuple[Box, Box, np.ndarray, np.ndarray]]:
        """A few whole blocks at a time: where they are in the grid and in the matrix, their values and scales."""
        info = self._source.tensors[name]
        for band, start in itertools.product(grid[0], grid[1][::_BLOCKS_AT_ONCE]):
            blocks = (range(band, band + 1), range(start, min(start + _BLOCKS_AT_ONCE, grid[1].stop)))
            sides = zip(blocks, BLOCK, info.shape, strict=True)
            covered = tuple(range(span.start * side, min(span.stop * side, size)) for span, side, size in sides)
            values = decode(self._source.read(name, covered), info.dtype)
            largest = np.maximum.reduceat(np.abs(values).max(axis=0), range(0, values.shape[1], BLOCK[1]))
            require_finite(largest, name)
            yield blocks, covered, values, scales_for(largest, np)[None]

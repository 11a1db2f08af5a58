"""Block-wise FP8 as an output: e4m3 values, and for each block of a matrix a scale that they are multiplied by."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, intersect, starting
from mcore_bridge.mapping.dtypes import E4M3, FLOAT32
from mcore_bridge.mapping.store import Read, Store, TensorInfo, part_of
from mcore_bridge.transforms.dequantise import blocks_of, grid_of
from mcore_bridge.transforms.floats import decode, encode

LARGEST = 448.0
SCALE = "_scale_inv"
BLOCK = (128, 128)

_BLOCKS_AT_ONCE = 16


def require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise BridgeError(f"{name} holds a value that is not finite, so it cannot be quantised.")


def scales_for(largest: Any, library: Any) -> Any:
    """Each block's scale, from its largest magnitude in float32. `library` is numpy or torch.

    It is 1 for a block of zeros, and for one so close to them that its scale would round to zero.
    """
    scales = largest / library.full_like(largest, LARGEST)  # On a GPU, dividing by a plain number rounds twice.
    return library.where(scales > 0, scales, library.ones_like(scales))


class Fp8Target(Store):
    """The `chosen` matrices in FP8, each followed by its scales."""

    def __init__(self, source: Store, chosen: Collection[str]) -> None:
        self._source, self._chosen = source, chosen
        self.tensors = tensors = {}
        for name, info in source.tensors.items():
            tensors[name] = TensorInfo(info.shape, E4M3) if name in chosen else info
            if name in chosen:
                tensors[name + SCALE] = TensorInfo(grid_of(info.shape, BLOCK), FLOAT32)

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        if (plain := name.removesuffix(SCALE)) not in self._chosen:
            return [(self._source, name, box)]
        bands = blocks_of(box[0], BLOCK[0]) if name == plain else box[0]
        rows = range(bands[0] * BLOCK[0], (bands[-1] + 1) * BLOCK[0])
        return [(self._source, plain, starting((rows,), self._source.tensors[plain].shape))]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name in self._chosen:
            for _, covered, values, scales in self._quantise(name, tuple(map(blocks_of, box, BLOCK))):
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

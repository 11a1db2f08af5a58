"""Tensors whose chunks lie flattened in other tensors, as they do in Megatron's optimizers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mcore_bridge.formats.chunks import row_major
from mcore_bridge.mapping.boxes import Box, Shape, positions, recent_indexes, shape_of, span_at, split, volume
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import BLOCK_BYTES, Read, Store, TensorInfo, part_of


class Piece(NamedTuple):
    """A box of the tensor `name` lies in row-major order along the last axis of `holder`."""

    name: str
    box: Box
    holder: str  # with {} in the place of the role
    start: int
    leading: Shape = ()  # the index along the holder's other axes


class PieceStore(Store):
    """What no piece holds is left as it is. Only the vocabulary's padding and frozen layers are such."""

    def __init__(self, holders: Store, pieces: Iterable[Piece], shapes: Mapping[str, Shape], role: str) -> None:
        self._holders, self._role = holders, role
        by_name = defaultdict(list)
        for piece in pieces:
            by_name[piece.name].append((piece.box, piece))
        self._index = recent_indexes(by_name.__getitem__)
        self.tensors = {name: TensorInfo(shapes[name], FLOAT32) for name in by_name}

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return ((self._holders, *self._place(piece, part)[:2]) for part, piece in self._index(name).overlaps(box))

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        for shared, piece in self._index(name).overlaps(box):
            # Whole rows are read, however few of their columns are wanted.
            width = len(piece.box[-1]) // len(shared[-1]) if shared else 1
            for part in split(shared, max(BLOCK_BYTES // FLOAT32.itemsize // width, 1)):
                self._read(piece, part, part_of(out, part, box))

    def _place(self, piece: Piece, part: Box) -> tuple[str, Box, list[int]]:
        """The holder and its box from the part's first value to its last, and the step along each axis of the part."""
        strides, within = row_major(shape_of(piece.box)), positions(part, piece.box)
        first = piece.start + sum(own.start * stride for own, stride in zip(within, strides, strict=True))
        steps = [own.step * stride for own, stride in zip(within, strides, strict=True)]
        length = 1 + sum((len(span) - 1) * step for span, step in zip(part, steps, strict=True))
        box = (*(span_at(at, 1) for at in piece.leading), span_at(first, length))
        return piece.holder.format(self._role), box, steps

    def _read(self, piece: Piece, part: Box, out: np.ndarray) -> None:
        holder, box, steps = self._place(piece, part)
        if volume(box) == volume(part) and out.flags.c_contiguous:
            self._holders.read_into(holder, box, out.reshape(shape_of(box)))
        else:
            flat = self._holders.read(holder, box).reshape(-1)
            out[...] = np.lib.stride_tricks.as_strided(flat, out.shape, [step * flat.itemsize for step in steps])


def of_fragments(name: str, shape: Shape, holder: str, held: Shape) -> list[Piece] | None:
    """The older `fully_sharded_model_space`: an axis for each axis's fragments, and one for a flattened fragment."""
    *counts, length = held
    if len(counts) != len(shape) or any(size % count for size, count in zip(shape, counts, strict=True)):
        return None
    sizes = [size // count for size, count in zip(shape, counts, strict=True)]
    if math.prod(sizes) != length:
        return None
    return [
        Piece(name, tuple(span_at(at * size, size) for at, size in zip(index, sizes, strict=True)), holder, 0, index)
        for index in np.ndindex(*counts)
    ]

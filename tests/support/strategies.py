"""Random shapes, boxes and tilings, and a store in memory."""

import math

import numpy as np
from hypothesis import strategies as st

from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.store import Store, TensorInfo

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


def numbered(shape):
    return np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


def index_of(box):
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


@st.composite
def boxes_in(draw, shape):
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple(
        range(start, draw(st.integers(start + 1, size)), draw(st.sampled_from([1, 1, 2, 3])))
        for start, size in zip(starts, shape, strict=True)
    )


@st.composite
def tilings(draw, shape, interleaved=True):
    boxes = [tuple(map(range, shape))]
    for _ in range(draw(st.integers(0, 12)) if shape else 0):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        span, cut = box[axis], draw(st.integers(0, len(box[axis])))
        halves = (span[::2], span[1::2]) if interleaved and draw(st.booleans()) else (span[:cut], span[cut:])
        boxes += [(*box[:axis], half, *box[axis + 1 :]) for half in halves if half]
    return boxes


class ArrayStore(Store):
    """`arrays` hold the bits of `dtype`."""

    def __init__(self, arrays, dtype="float32"):
        self.arrays = arrays
        self.tensors = {name: TensorInfo(array.shape, DTYPES[dtype]) for name, array in arrays.items()}

    def read_into(self, name, box, out):
        out[...] = self.arrays[name][index_of(box)]

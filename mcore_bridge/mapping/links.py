"""Links: a part of one tensor holds the same values as a part of another."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mcore_bridge.mapping.boxes import Box, Shape, narrowed, positions, whole


class Window(NamedTuple):
    """A box of a named tensor, seen along `axes` in that order. Every other axis is one index long."""

    name: str
    shape: Shape  # of the whole tensor
    box: Box
    axes: tuple[int, ...]

    @classmethod
    def of(cls, name: str, shape: Shape) -> "Window":
        return cls(name, shape, *_all_of(tuple(shape)))

    @property
    def size(self) -> Shape:
        box = self.box
        return tuple([len(box[axis]) for axis in self.axes])

    @property
    def fixed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.box)) if axis not in self.axes)

    def rows(self, start: int, count: int, step: int = 1) -> "Window":
        """`count` indices of the first axis."""
        return Window(self.name, self.shape, narrowed(self.box, self.axes[0], start, count, step), self.axes)

    def at(self, index: int) -> "Window":
        """One index of the first axis, which is dropped: an expert of a stack, say."""
        return self.rows(index, 1)._replace(axes=self.axes[1:])

    def transposed(self) -> "Window":
        return self._replace(axes=self.axes[::-1])


@lru_cache(maxsize=1024)  # Layers and experts repeat their shapes by the thousand.
def _all_of(shape: Shape) -> tuple[Box, tuple[int, ...]]:
    return whole(shape), tuple(range(len(shape)))


class Link(NamedTuple):
    """Two windows of one size and with the same values, which can be read in either direction.

    `near` is in the tensor that a rule is about, usually Megatron's, and `far` in one that it refers to.
    """

    near: Window
    far: Window

    def far_box(self, part: Box) -> Box:
        """The box of the far tensor that holds this part of the near window."""
        return matching_box(part, self.near, self.far)

    def far_view(self, array: np.ndarray) -> np.ndarray:
        """The same memory as `array`, a part of the near window, with the far tensor's axes."""
        return matching_view(array, self.near, self.far)


def matching_box(part: Box, window: Window, other: Window) -> Box:
    """The box of `other`'s tensor that holds this part of `window`, if the two are linked."""
    within = positions(part, window.box)
    box = list(other.box)
    for axis, other_axis in zip(window.axes, other.axes, strict=True):
        box[other_axis] = box[other_axis][within[axis]]
    return tuple(box)


def matching_view(array: np.ndarray, window: Window, other: Window) -> np.ndarray:
    """The same memory as `array`, a part of `window`, with the axes of `other`'s tensor."""
    fixed = other.fixed_axes
    seen = array.transpose(window.axes + window.fixed_axes)
    seen = seen.reshape(seen.shape[: len(window.axes)] + (1,) * len(fixed))
    order = other.axes + fixed
    return seen.transpose([order.index(axis) for axis in range(len(order))])

"""Links: a part of one tensor holds the same values as a part of another."""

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
        return cls(name, shape, whole(shape), tuple(range(len(shape))))

    @property
    def size(self) -> Shape:
        return tuple(len(self.box[axis]) for axis in self.axes)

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


class Link(NamedTuple):
    """Two windows of one size and with the same values. A link has no direction."""

    near: Window
    far: Window

    def flipped(self) -> "Link":
        return Link(self.far, self.near)

    def far_box(self, part: Box) -> Box:
        """The box of the far tensor that holds this part of the near window."""
        within = positions(part, self.near.box)
        box = list(self.far.box)
        for near_axis, far_axis in zip(self.near.axes, self.far.axes, strict=True):
            box[far_axis] = box[far_axis][within[near_axis]]
        return tuple(box)

    def far_view(self, array: np.ndarray) -> np.ndarray:
        """The same memory as `array`, a part of the near window, with the far tensor's axes."""
        far_fixed = self.far.fixed_axes
        seen = array.transpose(self.near.axes + self.near.fixed_axes)
        seen = seen.reshape(seen.shape[: len(self.near.axes)] + (1,) * len(far_fixed))
        order = self.far.axes + far_fixed
        return seen.transpose([order.index(axis) for axis in range(len(order))])

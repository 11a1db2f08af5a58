"""How MindSpore cuts one parameter over the ranks of a pipeline stage."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from mcore_bridge.mapping.boxes import Shape

_MAX_RANKS = 1 << 24


@dataclass(frozen=True)
class Layout:
    """Raises ValueError if the numbers describe no cut."""

    devices: Shape  # the ranks, in row-major order, as a matrix of this shape
    # For each tensor axis, the device axes that cut it, counted from the right. -1 stands for none.
    tensor_map: tuple[tuple[int, ...], ...]
    # Optimizer sharding cuts a slice's first axis again, among `size` of the ranks that would hold it.
    optimizer_step: int = 0
    optimizer_size: int = 0  # -1: among all of them
    full_shape: Shape | None = field(default=None, compare=False)  # only JSON files tell it

    def __post_init__(self) -> None:
        if not self.devices or min(self.devices) < 1 or self.ranks > _MAX_RANKS:
            raise ValueError(f"the device matrix {list(self.devices)} is impossible")
        used = [axis for axes in self.tensor_map for axis in axes if axis != -1]
        if len(set(used)) < len(used) or not all(0 <= axis < len(self.devices) for axis in used):
            raise ValueError(f"a tensor map does not fit the device matrix {list(self.devices)}")
        pieces, spare = self._optimizer_pieces, self._spare_axes
        if (
            pieces < 1
            or math.prod(self.devices[axis] for axis in spare) % pieces
            or (pieces > 1 and not self.tensor_map)
        ):
            raise ValueError(f"{self.optimizer_size} optimizer shards do not fit the devices {list(self.devices)}")
        if pieces > 1 and len(spare) == 1 and self.optimizer_step != math.prod(self.devices[spare[0] + 1 :]):
            raise ValueError(f"the optimizer step {self.optimizer_step} does not fit the devices {list(self.devices)}")

    @cached_property
    def ranks(self) -> int:
        return math.prod(self.devices)

    @property
    def is_disputed(self) -> bool:
        """Whether MindSpore's own `transform_checkpoints` places the slices elsewhere than the tensor map does.

        With optimizer shards over the first device axis, it takes the other axes in the tensor's order.
        """
        if self._optimizer_pieces == 1 or self._spare_axes != [0] or any(len(axes) > 1 for axes in self.tensor_map):
            return False
        order = [axis for axes in self._cutting_axes for axis in axes if self.devices[axis] > 1]
        return order != sorted(order)

    @cached_property
    def cuts(self) -> Shape:
        """Into how many equal parts each tensor axis is cut."""
        cuts = [math.prod(self.devices[axis] for axis in axes) for axes in self._cutting_axes]
        return (cuts[0] * self._optimizer_pieces, *cuts[1:]) if cuts else ()

    @property
    def is_whole(self) -> bool:
        return math.prod(self.cuts) == 1

    def part_of(self, rank: int) -> Shape:
        """Which of those parts a rank holds."""
        part = [self._index(rank, axes) for axes in self._cutting_axes]
        if (pieces := self._optimizer_pieces) > 1:
            part[0] = part[0] * pieces + self._index(rank, self._spare_axes) % pieces
        return tuple(part)

    def _index(self, rank: int, axes: list[int]) -> int:
        index = 0
        for axis in axes:
            index = index * self.devices[axis] + rank // math.prod(self.devices[axis + 1 :]) % self.devices[axis]
        return index

    @cached_property
    def _cutting_axes(self) -> list[list[int]]:
        return [[len(self.devices) - 1 - axis for axis in axes if axis != -1] for axes in self.tensor_map]

    @cached_property
    def _spare_axes(self) -> list[int]:
        used = {axis for axes in self._cutting_axes for axis in axes}
        return [axis for axis, size in enumerate(self.devices) if axis not in used and size > 1]

    @cached_property
    def _optimizer_pieces(self) -> int:
        if not (self.optimizer_step and self.optimizer_size):
            return 1
        copies = math.prod(self.devices[axis] for axis in self._spare_axes)
        return copies if self.optimizer_size == -1 else self.optimizer_size

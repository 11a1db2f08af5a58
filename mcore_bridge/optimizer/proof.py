"""A master weight, rounded, is its weight. That shows state which is misplaced, or of another save."""

from collections.abc import Iterable

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.store import Read, Store, part_of
from mcore_bridge.optimizer.values import WEIGHTS_ALONE
from mcore_bridge.transforms.floats import convert


def rounded_to(masters: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    """Flat, and as bits."""
    if dtype == FLOAT32:
        return masters.reshape(-1)
    bits = np.empty(masters.size, dtype.carrier)
    convert(masters.reshape(-1), FLOAT32, bits, dtype, name)
    return bits


class Proven(Store):
    """The masters. Reading one that does not round to its weight is an error, so no pass of its own is needed."""

    def __init__(self, masters: Store, weights: Store, origin: object, cause: str) -> None:
        self._masters, self._weights, self._origin, self._cause = masters, weights, origin, cause
        self.tensors = masters.tensors

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._masters, name, box), (self._weights, name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        self._masters.read_into(name, box, out)
        for part in self.tensors[name].blocks(box):
            expected = rounded_to(part_of(out, part, box), self._weights.tensors[name].dtype, name)
            if not np.array_equal(expected, self._weights.read(name, part).reshape(-1)):
                raise BridgeError(
                    f"The optimizer state in {self._origin} is corrupt: the master of {name} does not round to its "
                    f"weight. {self._cause} {WEIGHTS_ALONE}"
                )

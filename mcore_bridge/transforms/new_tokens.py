"""Rows for added tokens, near the mean of a table's old rows."""

import threading
from collections.abc import Collection

import numpy as np

from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.store import ResizedStore, Store, part_of
from mcore_bridge.transforms.floats import decode, encode

_SPREAD = 0.01  # of the old rows' standard deviation, so that no two tokens start alike


class GrownStore(ResizedStore):
    """Another store, whose named tables have `rows` rows.

    A new row depends only on its number and the old rows, so every rank and every parallel size makes the same.
    """

    def __init__(self, source: Store, names: Collection[str], rows: int) -> None:
        super().__init__(source, names, rows)
        self._names = names
        self._moments: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._lock = threading.Lock()

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        super().read_into(name, box, out)
        if name not in self._names:
            return
        info = self._source.tensors[name]
        for row in (row for row in box[0] if row >= info.shape[0]):
            mean, deviation = self._moments_of(name)
            values = mean + _SPREAD * deviation * np.random.RandomState(row).standard_normal(len(mean))
            part = range(row, row + 1), box[1]
            encode(values[None, box[1]].astype(np.float32), info.dtype, part_of(out, part, box), name)

    def _moments_of(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            if name not in self._moments:
                info = self._source.tensors[name]
                sums = np.zeros((2, info.shape[1]))
                for block in info.blocks():
                    values = decode(self._source.read(name, block), info.dtype).astype(np.float64)
                    sums[:, block[1]] += values.sum(0), np.square(values).sum(0)
                mean, square = sums / info.shape[0]
                self._moments[name] = mean, np.sqrt(np.maximum(square - mean**2, 0))
            return self._moments[name]

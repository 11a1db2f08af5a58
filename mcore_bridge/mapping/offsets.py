"""The one computation that a rule may ask for: a constant added to a tensor."""

from collections.abc import Iterable, Mapping

import numpy as np

from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.rounding import numpy_type, round_into
from mcore_bridge.mapping.store import Read, Store, TensorInfo


class OffsetStore(Store):
    """The tensors in `offsets` have that added, and those also in `dtypes` then have that dtype."""

    def __init__(self, source: Store, offsets: Mapping[str, float], dtypes: Mapping[str, DType]) -> None:
        self._source, self._offsets = source, offsets
        self.tensors = {
            name: TensorInfo(info.shape, dtypes[name]) if name in offsets and name in dtypes else info
            for name, info in source.tensors.items()
        }

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._source, name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name not in self._offsets:
            self._source.read_into(name, box, out)
            return
        values = self._source.read(name, box).view(numpy_type(self._source.tensors[name].dtype))
        with np.errstate(invalid="ignore"):  # A signalling NaN
            total = values.astype(np.float64) + self._offsets[name]
        round_into(total, self.tensors[name].dtype, out, name)


def rounded_by_offset(store: Store, offsets: Mapping[str, float]) -> list[str]:
    """The tensors that would not come back bit for bit from float32 with their offset."""
    there = OffsetStore(store, offsets, dict.fromkeys(offsets, FLOAT32))
    dtypes = {name: store.tensors[name].dtype for name in offsets}
    back = OffsetStore(there, {name: -offset for name, offset in offsets.items()}, dtypes)
    return [name for name in offsets if not np.array_equal(back.read(name), store.read(name))]

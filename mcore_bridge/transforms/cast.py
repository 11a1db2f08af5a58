"""Another dtype for every floating-point tensor."""

import numpy as np

from mcore_bridge.mapping.boxes import Box, split
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store, TensorInfo, part_of
from mcore_bridge.transforms.floats import decode, encode

_STEP_ELEMENTS = 1 << 19


class CastStore(Store):
    def __init__(self, source: Store, dtype: DType) -> None:
        self._source = source
        self.tensors = {
            name: TensorInfo(info.shape, dtype) if info.dtype.is_float else info
            for name, info in source.tensors.items()
        }

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        stored, wanted = self._source.tensors[name].dtype, self.tensors[name].dtype
        if stored == wanted:
            self._source.read_into(name, box, out)
            return
        for part in split(box, _STEP_ELEMENTS):
            encode(decode(self._source.read(name, part), stored), wanted, part_of(out, part, box), name)

"""Another dtype for every floating-point tensor."""

from collections.abc import Iterable

import numpy as np

from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.rounding import cast_tensors
from mcore_bridge.mapping.store import Read, Store, part_of
from mcore_bridge.transforms.floats import convert


class CastStore(Store):
    def __init__(self, source: Store, dtype: DType) -> None:
        self._source = source
        self.tensors = cast_tensors(source.tensors, dtype)

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._source, name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        stored, wanted = self._source.tensors[name].dtype, self.tensors[name].dtype
        if stored == wanted:
            self._source.read_into(name, box, out)
            return
        for part in self._source.tensors[name].blocks(box):
            target = part_of(out, part, box)
            result = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
            convert(self._source.read(name, part).reshape(-1), stored, result.reshape(-1), wanted, name)
            if result is not target:
                target[...] = result

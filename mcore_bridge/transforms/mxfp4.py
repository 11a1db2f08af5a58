"""MXFP4, as gpt-oss has it: two 4-bit values in a byte, and a power of two for each 32 of them."""

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, split
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store, TensorInfo, part_of
from mcore_bridge.transforms.floats import encode

_BLOCKS, _SCALES, _GROUP = "_blocks", "_scales", 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_NIBBLES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([_NIBBLES[np.arange(256) & 15], _NIBBLES[np.arange(256) >> 4]], axis=1)  # the low one first
_STEP_ELEMENTS = 1 << 18


class Mxfp4Source(Store):
    """Packed experts are [experts, out, in / 32, 16]. They come out as the unquantised release has them,
    [experts, in, out].
    """

    def __init__(self, stored: Store, dtype: DType, origin: object) -> None:
        self._stored = stored
        self._packed = {name.removesuffix(_BLOCKS) for name in stored.tensors if name.endswith(_BLOCKS)}
        self.tensors = tensors = {}
        for name, info in stored.tensors.items():
            if name.endswith(_BLOCKS):
                plain = name.removesuffix(_BLOCKS)
                scales = stored.tensors.get(plain + _SCALES)
                if (
                    info.shape[3:] != (_GROUP // 2,)
                    or info.dtype.name != "uint8"
                    or scales != TensorInfo(info.shape[:3], info.dtype)
                ):
                    raise BridgeError(
                        f"{origin}: {name} is {info} and {plain}{_SCALES} is {scales or 'missing'}, which is not "
                        "MXFP4 as gpt-oss packs it. Convert the model's unquantised release."
                    )
                tensors[plain] = TensorInfo((info.shape[0], info.shape[2] * _GROUP, info.shape[1]), dtype)
            elif not (name.endswith(_SCALES) and name.removesuffix(_SCALES) in self._packed):
                tensors[name] = info

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name not in self._packed:
            self._stored.read_into(name, box, out)
            return
        as_stored, target = (box[0], box[2], box[1]), out.swapaxes(1, 2)
        for part in split(as_stored, _STEP_ELEMENTS):
            experts, rows, columns = part
            groups = range(columns[0] // _GROUP, columns[-1] // _GROUP + 1)
            codes = self._stored.read(name + _BLOCKS, (experts, rows, groups, range(_GROUP // 2)))
            exponents = self._stored.read(name + _SCALES, (experts, rows, groups)).astype(np.int32) - 127
            values = np.ldexp(_PAIRS.take(codes, axis=0), exponents[..., None, None])
            unpacked = (experts, rows, range(groups.start * _GROUP, groups.stop * _GROUP))
            wanted = part_of(values.reshape(len(experts), len(rows), -1), part, unpacked)
            encode(wanted, self.tensors[name].dtype, part_of(target, part, as_stored), name)

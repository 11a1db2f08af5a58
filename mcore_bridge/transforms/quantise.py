"""Four-bit outputs: INT4 as Kimi's releases have it, and MXFP4 as gpt-oss has it. Both scale groups of 32 inputs."""

from abc import abstractmethod
from collections.abc import Collection, Iterable

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, split, starting, whole
from mcore_bridge.mapping.dtypes import DTYPES, DType
from mcore_bridge.mapping.store import Read, Store, TensorInfo, part_of
from mcore_bridge.transforms.dequantise import blocks_of
from mcore_bridge.transforms.floats import decode, encode, rounded
from mcore_bridge.transforms.fp8 import require_finite

GROUP = 32
_STEP_ELEMENTS = 1 << 18


class _Target(Store):
    """Another store, with several parts in the place of each of the `chosen` tensors."""

    def __init__(self, source: Store, chosen: Collection[str]) -> None:
        self._source = source
        self._parts: dict[str, tuple[str, str]] = {}
        self.tensors = tensors = {}
        for name, info in source.tensors.items():
            if name not in chosen:
                tensors[name] = info
                continue
            for suffix, part in self._parts_of(name, info).items():
                tensors[name + suffix], self._parts[name + suffix] = part, (name, suffix)

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        if name not in self._parts:
            return [(self._source, name, box)]
        plain, suffix = self._parts[name]
        return (
            [] if suffix == "_shape" else [(self._source, plain, starting(box[:1], self._source.tensors[plain].shape))]
        )

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name in self._parts:
            self._fill(*self._parts[name], box, out)
        else:
            self._source.read_into(name, box, out)

    @abstractmethod
    def _parts_of(self, name: str, info: TensorInfo) -> dict[str, TensorInfo]:
        """By what they add to its name."""

    @abstractmethod
    def _fill(self, name: str, suffix: str, box: Box, out: np.ndarray) -> None: ...

    def _values(self, name: str, box: Box) -> np.ndarray:
        values = decode(self._source.read(name, box), self._source.tensors[name].dtype)
        require_finite(values, name)
        return values


def _groups_in(inputs: int, name: str) -> int:
    if inputs % GROUP:
        raise BridgeError(f"{name} has {inputs} inputs, which make no whole groups of {GROUP}. Leave out quant_method.")
    return inputs // GROUP


def _inputs_of(groups: range) -> range:
    return range(groups.start * GROUP, groups.stop * GROUP)


def _packed(codes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)


class Int4Target(_Target):
    """compressed-tensors' `pack-quantized`: symmetric, with scales in the dtype of the weights."""

    def _parts_of(self, name: str, info: TensorInfo) -> dict[str, TensorInfo]:
        rows, groups = info.shape[0], _groups_in(info.shape[1], name)
        return {
            "_packed": TensorInfo((rows, groups * 4), DTYPES["int32"]),
            "_scale": TensorInfo((rows, groups), info.dtype),
            "_shape": TensorInfo((2,), DTYPES["int64"]),
        }

    def _fill(self, name: str, suffix: str, box: Box, out: np.ndarray) -> None:
        info = self._source.tensors[name]
        if suffix == "_shape":
            out[...] = part_of(np.array(info.shape), box, whole((2,)))
            return
        per_group = 4 if suffix == "_packed" else 1
        for rows, columns in split(box, _STEP_ELEMENTS // GROUP * per_group):
            groups = blocks_of(columns, per_group)
            values = self._values(name, (rows, _inputs_of(groups))).reshape(-1, GROUP)
            scales = _int4_scales(values, info.dtype, name)
            if suffix == "_packed":
                result = _packed((_int4_codes(values, scales) + 8).astype(np.uint8)).view(np.uint32)
            else:
                encode(scales, info.dtype, result := np.empty(scales.shape, info.dtype.carrier), name)
            covered = rows, range(groups.start * per_group, groups.stop * per_group)
            part_of(out, (rows, columns), box)[...] = part_of(result.reshape(len(rows), -1), (rows, columns), covered)


def _int4_codes(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(values / scales).clip(-8, 7))


def _int4_scales(values: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    """A seventh of each group's largest magnitude, unless another scale gives exactly the group's values.

    One does if they came from INT4. But their largest code need not have been 7, and its product was rounded.
    """
    magnitudes = np.sort(np.abs(values), axis=1)
    largest = magnitudes[:, -1:]

    def scales_for(groups: np.ndarray | slice, code: int, last_places: int = 0) -> np.ndarray:
        bits = np.empty(largest[groups].shape, dtype.carrier)
        encode(largest[groups] / np.float32(code), dtype, bits, name)
        positive = np.maximum(bits.astype(np.int64) + last_places, 1)
        return np.where(largest[groups] > 0, decode(positive.astype(dtype.carrier), dtype), np.float32(1))

    scales = scales_for(slice(None), 7)
    unsettled = np.flatnonzero(np.count_nonzero(magnitudes[:, 1:] != magnitudes[:, :-1], axis=1) <= 8)
    for code in (7, 8, 6, 5, 4, 3, 2, 1):
        for last_places in (0, -1, 1):
            if not unsettled.size:
                return scales
            tried = scales_for(unsettled, code, last_places)
            products = _int4_codes(values[unsettled], tried) * tried
            exact = (rounded(products, dtype, name) == values[unsettled]).all(axis=1)
            scales[unsettled[exact]] = tried[exact]
            unsettled = unsettled[~exact]
    return scales


class Mxfp4Target(_Target):
    """Stacks of [experts, in, out] as blocks of [experts, out, in / 32, 16], with a power of two for each."""

    def _parts_of(self, name: str, info: TensorInfo) -> dict[str, TensorInfo]:
        grid = info.shape[0], info.shape[2], _groups_in(info.shape[1], name)
        return {
            "_blocks": TensorInfo((*grid, GROUP // 2), DTYPES["uint8"]),
            "_scales": TensorInfo(grid, DTYPES["uint8"]),
        }

    def _fill(self, name: str, suffix: str, box: Box, out: np.ndarray) -> None:
        # In the order of the source, so that it is read in long runs.
        for experts, wanted, rows in split((box[0], box[2], box[1]), _STEP_ELEMENTS // GROUP):
            groups = blocks_of(wanted, 1)
            values = self._values(name, (experts, _inputs_of(groups), rows))
            values = values.reshape(len(experts), len(groups), GROUP, len(rows))
            magnitudes = np.abs(values)
            # The least power of two that brings the largest within 6, which is 0.75 times 8.
            fractions, exponents = np.frexp(largest := magnitudes.max(axis=2, keepdims=True))
            exponents = np.where(largest > 0, exponents - 3 + (fractions > 0.75), -127).clip(min=-127)
            if suffix == "_blocks":
                codes = _fp4_codes(magnitudes * np.ldexp(np.float32(1), -exponents)) | np.signbit(values) * np.uint8(8)
                result = _packed(codes.transpose(0, 3, 1, 2))
            else:
                result = (exponents[:, :, 0] + 127).transpose(0, 2, 1)
            part, covered = (experts, rows, wanted, *box[3:]), (experts, rows, groups, *whole(result.shape[3:]))
            part_of(out, part, box)[...] = part_of(result, part, covered)


def _fp4_codes(magnitudes: np.ndarray) -> np.ndarray:
    """Of the nearest values. A tie goes to the even code."""
    codes = np.zeros(magnitudes.shape, np.uint8)
    for lower, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += magnitudes >= midpoint if lower % 2 else magnitudes > midpoint
    return codes

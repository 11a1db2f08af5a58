"""Finds NaN and infinities in bits, without decoding them, as they pass by anyway."""

from collections.abc import Iterable, Mapping

import numpy as np

from mcore_bridge.errors import some_of
from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.store import Read, Store

NAN, INFINITY = "NaN", "Inf"
# The bits of an infinity. A larger magnitude is a NaN.
_INFINITIES = {"float64": 0x7FF << 52, "float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}
_INFINITIES["float8_e5m2"] = 0x7C
# The formats without infinities, and the bits of their NaN.
_NANS = {"float8_e4m3fn": (0x7F, 0xFF), "float8_e8m0fnu": (0xFF,)}
_NANS |= dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz"), (0x80,))
_STEP_BYTES = 512 << 10  # so that the second pass finds them in the processor's cache


def not_finite_in(bits: np.ndarray, dtype: DType) -> set[str]:
    """Which of NaN and Inf are among these values."""
    if dtype.name == "complex64":
        return not_finite_in(np.ascontiguousarray(bits).reshape(-1).view(np.uint32), FLOAT32)
    if dtype.name in _NANS:
        return {NAN for code in _NANS[dtype.name] if (bits == code).any()}
    if (infinity := _INFINITIES.get(dtype.name)) is None or not bits.size:
        return set()
    sign, signed = 1 << 8 * dtype.itemsize - 1, f"i{dtype.itemsize}"
    found, step = set(), _STEP_BYTES // dtype.itemsize
    flat = bits.reshape(-1) if bits.flags.c_contiguous else None
    for part in [bits] if flat is None else (flat[start : start + step] for start in range(0, flat.size, step)):
        # The largest as a signed number is the largest positive one, and as an unsigned one the lowest negative.
        if part.view(signed).max() >= infinity or part.max() >= sign + infinity:
            magnitudes = part & part.dtype.type(sign - 1)
            found |= {NAN} if magnitudes.max() > infinity else set()
            found |= {INFINITY} if (magnitudes == infinity).any() else set()
    return found


class Findings:
    """The tensors that hold NaN or Inf. Any thread may add to it."""

    def __init__(self) -> None:
        self._found: set[tuple[str, str]] = set()

    def add(self, name: str, kinds: Iterable[str]) -> None:
        self._found.update((name, kind) for kind in kinds)

    def look_at(self, name: str, bits: np.ndarray, dtype: DType) -> None:
        self.add(name, not_finite_in(bits, dtype))

    @classmethod
    def pooled(cls, parts: Iterable["Findings"]) -> "Findings":
        whole = cls()
        whole._found = {pair for part in parts for pair in part._found}
        return whole

    def by_tensor(self) -> dict[str, str]:
        """For each, "NaN", "Inf" or "NaN and Inf". The first layer comes first, since faults spread upwards."""
        names = sorted({name for name, _ in self._found}, key=lambda name: [p.zfill(9) for p in name.split(".")])
        return {name: " and ".join(k for k in (NAN, INFINITY) if (name, k) in self._found) for name in names}


def warnings_of(found: Mapping[str, str], place: object) -> list[str]:
    if not found:
        return []
    count = "1 tensor" if len(found) == 1 else f"{len(found):,} tensors"
    listed = some_of(f"{name} ({kinds})" for name, kinds in found.items())
    return [f"{place} holds values that are not finite, in {count}: {listed}."]


class Watched(Store):
    """The same store. What is read of it is looked at for `findings`, under its name and the `suffix`."""

    def __init__(self, source: Store, findings: Findings, suffix: str = "") -> None:
        self._source, self._findings, self._suffix = source, findings, suffix
        self.tensors = source.tensors

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(self._source, name, box)]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        self._source.read_into(name, box, out)
        self._findings.look_at(name + self._suffix, out, self.tensors[name].dtype)

"""Between the bits of any floating-point dtype and float32 values, quickly, by the rules of `mapping.rounding`."""

from functools import cache

import numpy as np

from mcore_bridge.mapping.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from mcore_bridge.mapping.rounding import in_range, numpy_type, round_into

# Small enough that each pass over the values finds them in the processor's cache.
_STEP_BYTES = 512 << 10


def decode(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """The values, as float32. For float32 itself this is a view."""
    if dtype == BFLOAT16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype.is_float and dtype.itemsize <= 2:
        return np.asarray(_values_of_all_bits(dtype).take(bits, mode="wrap"))
    with np.errstate(all="ignore"):
        return bits.view(numpy_type(dtype)).astype(np.float32, copy=False)


@cache
def _values_of_all_bits(dtype: DType) -> np.ndarray:
    """A table of the value of each bit pattern. Looking a value up is several times faster than numpy's conversion."""
    with np.errstate(all="ignore"):
        return np.arange(1 << 8 * dtype.itemsize, dtype=dtype.carrier).view(numpy_type(dtype)).astype(np.float32)


def encode(values: np.ndarray, dtype: DType, out: np.ndarray, name: str) -> None:
    """Round float32 `values` into `out`. A finite value that would become infinite is an error."""
    with np.errstate(all="ignore"):
        if dtype in (BFLOAT16, FLOAT16) and values.dtype == np.float32 and values.ndim and in_range(values, dtype):
            bits = values.view(np.uint32)
            np.copyto(out.view(np.uint16), _as_bfloat16(bits) if dtype == BFLOAT16 else _as_float16(bits), "unsafe")
        else:
            round_into(values, dtype, out, name)


def rounded(values: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    """Float32 `values` as they would be in `dtype`."""
    if dtype == FLOAT32:
        return values
    encode(values, dtype, bits := np.empty(values.shape, dtype.carrier), name)
    return decode(bits, dtype)


def _as_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Round to bfloat16.

    For values in range. Adding just under a half, and the last bit that is kept, rounds ties to even.
    """
    result = bits >> 16
    result &= 1
    result += bits
    result += 0x7FFF
    result >>= 16
    return result


def _as_float16(bits: np.ndarray) -> np.ndarray:
    """Round to float16. For values in range, in the low 16 bits. numpy's own conversion takes one value at a time.

    The processor does the rounding, when each magnitude is added to a float32 whose last place is
    the float16's. That number's fraction starts out as the float16's exponent field.
    """
    lowest = 127 - 14  # the exponent below which float16 is subnormal
    result = bits & 0x7FFFFFFF
    addend = result >> 23
    np.maximum(addend, np.full(addend.shape[-1], lowest, np.uint32), out=addend)  # A scalar would not be vectorised.
    addend *= (1 << 23) + (1 << 10)
    addend += (13 << 23) - (lowest << 10)
    np.add(result.view(np.float32), addend.view(np.float32), out=result.view(np.float32))
    sign = np.right_shift(bits, 16, out=addend)
    sign &= 0x8000
    result |= sign
    return result


def convert(bits: np.ndarray, stored: DType, out: np.ndarray, wanted: DType, name: str) -> None:
    """`encode` after `decode`, but faster. Both arrays are flat."""
    step = _STEP_BYTES // max(stored.itemsize, wanted.itemsize)
    for start in range(0, len(bits), step):
        part, target = bits[start : start + step], out[start : start + step]
        if wanted == FLOAT32 and stored == BFLOAT16:
            np.left_shift(part, 16, out=target, dtype=np.uint32)
        elif wanted == FLOAT32 and stored == FLOAT16:
            _values_of_all_bits(stored).view(np.uint32).take(part, out=target, mode="wrap")
        elif {stored, wanted} == {BFLOAT16, FLOAT16}:
            if (unusual := _move_fields(part, stored, target)).size:
                others = np.empty(unusual.size, np.uint16)
                encode(decode(part[unusual], stored), wanted, others, name)
                target[unusual] = others
        elif stored.itemsize > FLOAT32.itemsize:  # By way of float32 as in torch, but not blind to an overflow.
            narrowed = np.empty(len(part), FLOAT32.carrier)
            encode(part.view(np.float64), FLOAT32, narrowed, name)
            encode(decode(narrowed, FLOAT32), wanted, target, name)
        else:
            encode(decode(part, stored), wanted, target, name)


def _move_fields(bits: np.ndarray, stored: DType, out: np.ndarray) -> np.ndarray:
    """From one 16-bit float to the other. Returns where that is wrong: outside float16's normal numbers."""
    rebias = (127 - 15) << 7
    magnitude = bits & 0x7FFF
    if stored == BFLOAT16:
        magnitude -= rebias
        np.left_shift(magnitude, 3, out=out)
    else:  # Three bits go, rounded as in `_as_bfloat16`.
        np.right_shift(magnitude, 3, out=out)
        out &= 1
        out += magnitude
        out += 3
        out >>= 3
        out += rebias
    out |= bits & 0x8000
    exponent_step = 1 << (7 if stored == BFLOAT16 else 10)
    magnitude -= exponent_step  # What was below wraps around.
    return np.flatnonzero(magnitude >= 30 * exponent_step)

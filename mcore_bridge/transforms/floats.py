"""Between the bits of any floating-point dtype and float32 values, quickly, by the rules of `mapping.rounding`."""

import math
import threading
from functools import cache
from typing import Any

import numpy as np

from mcore_bridge.mapping.dtypes import BFLOAT16, E4M3, FLOAT16, FLOAT32, DType
from mcore_bridge.mapping.rounding import in_range, numpy_type, round_into

# Small enough that each pass over the values finds them in the processor's cache.
_STEP_BYTES = 512 << 10
STEP_ELEMENTS = 1 << 19  # for sums on several threads, which with shorter steps would wait for the GIL
_thread = threading.local()


def scratch(slot: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """This thread's memory of that name, until it asks for it again. New memory for each step would not be cached."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if len(held := getattr(_thread, slot, ())) < size or not size:
        setattr(_thread, slot, held := np.empty(size, np.uint8))
    return np.ndarray(shape, dtype, held)  # type: ignore[arg-type]


def decode(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """The values, as float32. For float32 itself this is a view."""
    if dtype == BFLOAT16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype.is_float and dtype.itemsize <= 2:
        return np.asarray(_values_of_all_bits(dtype).take(bits, mode="wrap"))
    with np.errstate(all="ignore"):
        return bits.view(numpy_type(dtype)).astype(np.float32, copy=False)


def decode_pairs(bits: np.ndarray, slot: str) -> np.ndarray:
    """An even number of bfloat16 values as two rows of float32: those at even places, and those at odd ones.

    Twice as fast as `decode`, since numpy then converts no type. For work in which their order does not matter.
    The result lies in the thread's `scratch` of that slot.
    """
    pairs, values = bits.view(np.uint32), scratch(slot, (2, len(bits) // 2), np.uint32)
    np.left_shift(pairs, 16, out=values[0])
    np.bitwise_and(pairs, 0xFFFF0000, out=values[1])
    return values.view(np.float32)


def encode_pairs(values: np.ndarray, out: np.ndarray, name: str) -> None:
    """The way back from `decode_pairs`, with the rounding of `encode`."""
    if not in_range(values, BFLOAT16):
        encode(values.T, BFLOAT16, out.reshape(-1, 2), name)
        return
    even, odd = _as_bfloat16(values.view(np.uint32))
    odd <<= 16
    np.bitwise_or(even, odd, out=out.view(np.uint32))


@cache
def _values_of_all_bits(dtype: DType) -> np.ndarray:
    """A table of the value of each bit pattern. Looking a value up is several times faster than numpy's conversion."""
    if dtype == E4M3:  # By its definition, which spares the slow import of ml_dtypes.
        exponent, fraction = np.divmod(np.arange(127), 8)
        magnitudes = np.append(np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10), np.nan)
        return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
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
    """Round to float16. For values in range, in the low 16 bits. numpy's own conversion takes one value at a time."""
    result = narrow_magnitudes(bits & 0x7FFFFFFF, 10, -14)
    sign = bits >> 16
    sign &= 0x8000
    result |= sign
    return result


def narrow_magnitudes(bits: np.ndarray, fraction_bits: int, least_exponent: int) -> np.ndarray:
    """Round float32 magnitudes, in place, to a narrower float in whose range they are. Its bits are the low ones.

    The processor does the rounding, when each magnitude is added to a float32 whose last place is
    the narrow one's. That number's fraction starts out as the narrow one's exponent field.
    """
    lowest = 127 + least_exponent  # the exponent below which the narrow float is subnormal
    addend = bits >> 23
    np.maximum(addend, np.full(addend.shape[-1], lowest, np.uint32), out=addend)  # A scalar would not be vectorised.
    addend *= (1 << 23) + (1 << fraction_bits)
    addend += (23 - fraction_bits << 23) - (lowest << fraction_bits)
    np.add(bits.view(np.float32), addend.view(np.float32), out=bits.view(np.float32))
    return bits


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

"""Between the bits of any floating-point dtype and float32 values, rounding as torch does."""

from functools import cache

import ml_dtypes
import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.dtypes import BFLOAT16, FLOAT32, DType


def numpy_type(dtype: DType) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, dtype.name, dtype.name))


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
    """Looking a value up is several times faster than numpy's conversion."""
    with np.errstate(all="ignore"):
        return np.arange(1 << 8 * dtype.itemsize, dtype=dtype.carrier).view(numpy_type(dtype)).astype(np.float32)


def encode(values: np.ndarray, dtype: DType, out: np.ndarray, name: str) -> None:
    """Round float32 `values` into `out`. A finite value that would become infinite is an error."""
    rounded = out.view(numpy_type(dtype))
    with np.errstate(all="ignore"):
        np.copyto(rounded, values, casting="unsafe")
        if dtype.itemsize >= FLOAT32.itemsize or not values.size:
            return
        limit = float(ml_dtypes.finfo(numpy_type(dtype)).max)
        if -limit <= values.min() and values.max() <= limit:
            return
        overflowed = values[np.isfinite(values) & ~np.isfinite(rounded)]
    if overflowed.size:
        raise BridgeError(f"{name} holds {overflowed[0]:g}, which is too large for {dtype}. Choose a wider dtype.")

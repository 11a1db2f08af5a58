"""What a change of dtype does, to files and to live models alike.

Values round to the nearest, and ties to even, as in torch. An infinity or a NaN stays one. A finite value that would
become infinite is an error. Faster casts elsewhere take only values that are `in_range`, and leave the rest to this.
"""

from collections.abc import Container, Mapping
from functools import cache

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.dtypes import BFLOAT16, FLOAT32, DType
from mcore_bridge.mapping.store import TensorInfo

_OF_NUMPY = ("float16", "float32", "float64")


def cast_tensors(
    tensors: Mapping[str, TensorInfo], dtype: DType | None, never_rounded: Container[str] = ()
) -> dict[str, TensorInfo]:
    """The tensors of a model that is asked for in `dtype`."""
    return {
        name: TensorInfo(info.shape, dtype) if dtype and info.dtype.is_float and name not in never_rounded else info
        for name, info in tensors.items()
    }


def numpy_type(dtype: DType) -> np.dtype:
    if dtype.name in _OF_NUMPY:
        return np.dtype(dtype.name)
    import ml_dtypes  # It takes as long to import as a gigabyte to copy, so the usual casts do without it.

    return np.dtype(getattr(ml_dtypes, dtype.name, dtype.name))


@cache
def largest(dtype: DType) -> float:
    if dtype == BFLOAT16:
        return (2 - 2.0**-7) * 2.0**127
    if dtype.name in _OF_NUMPY:
        return float(np.finfo(dtype.name).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(numpy_type(dtype)).max)


def can_overflow(stored: DType, wanted: DType) -> bool:
    return stored != wanted and stored.is_float and wanted.is_float and largest(stored) > largest(wanted)


def in_range(values: np.ndarray, dtype: DType) -> bool:
    """Whether all values are finite and fit the dtype."""
    return not values.size or -largest(dtype) <= float(values.min()) <= float(values.max()) <= largest(dtype)


def round_into(values: np.ndarray, dtype: DType, out: np.ndarray, name: str) -> None:
    """Round float32 or float64 `values` into the bits `out`. `name` is their tensor's."""
    rounded = out.view(numpy_type(dtype))
    with np.errstate(all="ignore"):
        # torch takes a float64 by way of float32.
        steps = values.astype(np.float32, copy=False) if dtype.itemsize < FLOAT32.itemsize else values
        np.copyto(rounded, steps, casting="unsafe")
        if dtype.itemsize >= values.itemsize or in_range(values, dtype):
            return
        if (overflowed := values[np.isfinite(values) & ~np.isfinite(rounded)]).size:
            raise BridgeError(f"{name} holds {overflowed[0]:g}, which is too large for {dtype}. Choose a wider dtype.")

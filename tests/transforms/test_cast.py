import numpy as np
import pytest
import torch

from mcore_bridge import BridgeError
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.transforms.cast import CastStore
from tests.support.strategies import ArrayStore

FLOATS = ["float32", "float16", "bfloat16"]


@pytest.mark.parametrize("wanted", FLOATS)
@pytest.mark.parametrize("stored", FLOATS)
def test_every_kind_of_value_rounds_as_in_torch(stored, wanted):
    bits = np.arange(1 << 16, dtype=DTYPES[stored].carrier)
    if stored == "float32":  # Exact ties for both narrow types, and their neighbours.
        bits = (bits[:, None] << 16 | np.array([0, 0xFFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)).ravel()
    values = torch.from_numpy(bits).view(getattr(torch, stored))
    expected = values.to(getattr(torch, wanted))
    fits = ~(values.isfinite() & expected.isinf())
    cast = CastStore(ArrayStore({"t": bits[fits.numpy()]}, stored), DTYPES[wanted]).read("t")
    actual, expected = torch.from_numpy(cast).view(expected.dtype), expected[fits]
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual.nan_to_num().view(torch.uint8), expected.nan_to_num().view(torch.uint8))


def test_an_overflow_is_an_error():
    store = CastStore(ArrayStore({"big": np.array([1, -7e4], np.float32).view(np.uint32)}), DTYPES["float16"])
    with pytest.raises(BridgeError, match="big holds -70000, which is too large for float16"):
        store.read("big")

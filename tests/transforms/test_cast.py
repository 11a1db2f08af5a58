import re

import numpy as np
import pytest
import torch

from mcore_bridge import BridgeError
from mcore_bridge.mapping import rounding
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


@pytest.mark.parametrize("name", [*FLOATS, "float64", "float8_e4m3fn"])
def test_the_largest_value_is_torchs(name):
    assert rounding.largest(DTYPES[name]) == torch.finfo(getattr(torch, name)).max


@pytest.mark.parametrize(("wanted", "largest"), [("float16", 65504), ("bfloat16", 3.389e38)])
def test_blocks_whose_values_are_all_in_range(wanted, largest):
    """They take a faster way than a block with a NaN or an infinity does."""
    endings = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | endings).view(np.float32).ravel()
    values = values[np.abs(values) <= largest]
    cast = CastStore(ArrayStore({"t": values.view(np.uint32)}), DTYPES[wanted]).read("t")
    assert np.array_equal(cast, torch.from_numpy(values).to(getattr(torch, wanted)).view(torch.uint16).numpy())


@pytest.mark.parametrize(
    ("stored", "wanted", "value"),
    [("float32", "float16", -7e4), ("bfloat16", "float16", 65536), ("float64", "float32", 1e39)],
)
def test_an_overflow_is_an_error(stored, wanted, value):
    bits = torch.tensor([1, value], dtype=getattr(torch, stored)).view(torch.uint8).numpy().view(DTYPES[stored].carrier)
    store = CastStore(ArrayStore({"big": bits}, stored), DTYPES[wanted])
    with pytest.raises(BridgeError, match=re.escape(f"big holds {value:g}, which is too large for {wanted}")):
        store.read("big")

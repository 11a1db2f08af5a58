"""The `fully_sharded_model_space` of megatron-core 0.14 and earlier, which flattens each rank's fragment."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mcore_bridge.formats.safetensors import read_header, store_of
from mcore_bridge.optimizer.pieces import PieceStore, of_fragments

SHAPE = (2, 12, 88, 32)  # layers, experts, rows, columns


@pytest.mark.parametrize("counts", [(2, 12, 4, 1), (2, 12, 1, 2), (1, 1, 1, 1)])
def test_any_box_is_read_from_the_fragments(tmp_path, counts):
    whole = torch.arange(np.prod(SHAPE), dtype=torch.float32).reshape(SHAPE)
    cut = whole.reshape([own for size, count in zip(SHAPE, counts, strict=True) for own in (count, size // count)])
    held = cut.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(*counts, -1).contiguous()
    save_file({"held": held}, file := tmp_path / "state.safetensors")
    pieces = of_fragments("weight", SHAPE, "held", tuple(held.shape))
    store = PieceStore(store_of(read_header(file), file), pieces, {"weight": SHAPE}, "exp_avg")
    for box in (tuple(map(range, SHAPE)), (range(1, 2), range(3, 11), range(5, 80, 2), range(7, 30))):
        assert np.array_equal(store.read("weight", box).view(np.float32), whole.numpy()[np.ix_(*box)])


@pytest.mark.parametrize("held", [(2, 12, 4, 1, 700), (2, 12, 5, 1, 704), (24, 4, 1, 704)])
def test_a_holder_of_another_size_has_no_fragments(held):
    assert of_fragments("weight", SHAPE, "held", held) is None

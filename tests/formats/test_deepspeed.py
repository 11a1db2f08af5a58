"""The ZeRO reader, at rank counts and shapes that no real run here reaches."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mcore_bridge import BridgeError
from mcore_bridge.formats.deepspeed.folders import last_save
from mcore_bridge.formats.deepspeed.reader import open_zero
from tests.support.strategies import boxes_in, index_of, shapes
from tests.support.zero import write_zero

GROUPS = [{"a": torch.rand(5, 7), "b": torch.rand(9)}]
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def bits(tensor):
    return tensor.view(torch.uint32 if tensor.dtype == torch.float32 else torch.uint16).numpy()


@settings(max_examples=100)
@given(
    stage=st.sampled_from([1, 2, 3, 3]),
    world=st.integers(1, 13),
    group_shapes=st.lists(st.lists(shapes, min_size=1, max_size=4), min_size=1, max_size=3),
    frozen_shapes=st.lists(shapes, max_size=2),
    layout=st.fixed_dictionaries(
        {"alignment": st.sampled_from([1, 8]), "keep_padding": st.booleans(), "sub_group": st.integers(1, 5)}
    ),
    data=st.data(),
)
def test_any_box_of_any_layout(stage, world, group_shapes, frozen_shapes, layout, data):
    generator = torch.Generator().manual_seed(0)

    def draw(prefix, sizes):
        return {f"{prefix}.{at}": torch.randn(shape, generator=generator) for at, shape in enumerate(sizes)}

    groups = [draw(f"group{at}", sizes) for at, sizes in enumerate(group_shapes)]
    frozen = {name: tensor.bfloat16() for name, tensor in draw("frozen", frozen_shapes).items()}
    expected = {name: tensor for group in (*groups, frozen) for name, tensor in group.items()}
    with tempfile.TemporaryDirectory() as folder:
        weights = open_zero(write_zero(Path(folder), stage, world, groups, frozen, **layout), True).weights
        assert list(weights.tensors) == list(expected)
        for name, tensor in expected.items():
            assert np.array_equal(weights.read(name), bits(tensor))
            box = data.draw(boxes_in(tuple(tensor.shape)))
            assert np.array_equal(weights.read(name, box), bits(tensor)[index_of(box)])


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "other, saying",
    [
        ({"world": 4}, "by 4 rank"),
        ({"step": 4}, "at step 4"),
        ({"groups": [{"a": torch.rand(5, 17), "b": torch.rand(9)}]}, "master weights where"),
        ({"groups": [{"a": torch.rand(5, 2), "b": torch.rand(9)}]}, "master weights where"),
    ],
)
def test_a_rank_of_another_save_is_named(tmp_path, stage, other, saying):
    ours = write_zero(tmp_path / "ours", stage, 3, GROUPS)
    theirs = write_zero(tmp_path / "theirs", stage, **{"world": 3, "groups": GROUPS} | other)
    (theirs / OPTIMIZER.format(1)).replace(ours / OPTIMIZER.format(1))
    with pytest.raises(BridgeError, match=f"{ours / OPTIMIZER.format(1)} .*{saying}"):
        open_zero(ours, True)


@pytest.mark.parametrize(
    "stray, saying",
    [
        (OPTIMIZER.format(10), "not of this save"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", "different runs"),
        ("mp_rank_00_model_states.pt", "not of the same run"),
        ("zero_pp_rank_0_mp_rank_01_model_states.pt", "tensor, pipeline or expert"),
        ("layer_01-model_00-model_states.pt", "tensor, pipeline or expert"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "tensor, pipeline or expert"),
    ],
)
def test_files_that_do_not_belong_are_named(tmp_path, stray, saying):
    (write_zero(tmp_path, 3, 2, GROUPS) / stray).touch()
    with pytest.raises(BridgeError, match=f"{stray} .*{saying}"):
        open_zero(tmp_path, True)


def test_a_truncated_or_damaged_rank_is_named(tmp_path):
    path = write_zero(tmp_path, 3, 2, GROUPS) / OPTIMIZER.format(0)
    content = path.read_bytes()
    at = content.index(GROUPS[0]["a"][0].numpy().tobytes())
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    weights = open_zero(tmp_path, True).weights
    with pytest.raises(BridgeError, match=f"{path} is damaged"):
        weights.read("a"), weights.read("b")
    path.write_bytes(content[:-100])
    with pytest.raises(BridgeError, match=f"{path} is not a valid"):
        open_zero(tmp_path, True)


def test_the_training_dtype_of_stage_2_needs_only_the_model_file(tmp_path):
    for path in write_zero(tmp_path, 2, 2, GROUPS).glob("*optim_states.pt"):
        path.unlink()
    assert np.array_equal(open_zero(tmp_path, False).weights.read("a"), bits(GROUPS[0]["a"].bfloat16()))
    with pytest.raises(BridgeError, match=r"rank_0_mp_rank_00_optim_states\.pt is missing"):
        open_zero(tmp_path, True)


def test_which_save_is_read(tmp_path):
    first = write_zero(tmp_path / "iter_9.pth", 2, 1, GROUPS)
    assert last_save(tmp_path) == last_save(first) == last_save(first / OPTIMIZER.format(0)) == first
    write_zero(tmp_path / "iter_10.pth", 2, 1, GROUPS)
    with pytest.raises(BridgeError, match=r"no `latest` .*iter_10\.pth, iter_9\.pth"):
        last_save(tmp_path)
    (tmp_path / "last_checkpoint").write_text("/where/it/was/trained/iter_9.pth")
    assert last_save(tmp_path) == first
    for text in ("iter_11.pth", "..", ""):
        (tmp_path / "latest").write_text(text)
        with pytest.raises(BridgeError, match="latest names"):
            last_save(tmp_path)

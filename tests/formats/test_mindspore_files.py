import json
from contextlib import suppress

import numpy as np
import pytest

from mcore_bridge import BridgeError
from mcore_bridge.formats.mindspore.folders import rank_files
from mcore_bridge.formats.mindspore.strategy import read_strategy
from mcore_bridge.formats.mindspore.weight_file import read_weight_file, store_of
from tests.support.mindspore import Cut, blob, numbers, record, save_strategy, save_weights, varint

ARRAYS = {
    "a.weight": np.arange(105, dtype=np.float32).reshape(3, 5, 7),
    "b.weight": np.arange(9, dtype=np.float16),
    "empty": np.zeros((0, 3), np.uint8),
    "flags": np.array([True, False]),
    "step_num": np.array(7),
}
CUTS = {"a": Cut([2, 4], [0, -1], 2), "b": Cut([2, 2, 2], [[0, 2], 1]), "c": Cut([8], [[0]])}


def read_all(path):
    store = store_of(read_weight_file(path).tensors, path)
    return {name: (info.dtype.name, info.shape, store.read(name).tobytes()) for name, info in store.tensors.items()}


@pytest.mark.parametrize("record_bytes", [8, 24, 136, 1 << 29])
def test_a_tensor_may_lie_in_several_records(tmp_path, record_bytes):
    path = save_weights(tmp_path / "m.ckpt", ARRAYS, crc=True, record_bytes=record_bytes)
    assert read_all(path) == {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in ARRAYS.items()}


def test_packed_dims_and_old_scalars(tmp_path):
    packed = blob(1, blob(1, "a") + blob(2, blob(1, bytes([2, 3])) + blob(2, "Int8") + blob(3, b"abcdef")))
    (tmp_path / "m.ckpt").write_bytes(packed + record("b", [0], "Int8", b"g"))
    assert read_all(tmp_path / "m.ckpt") == {"a": ("int8", (2, 3), b"abcdef"), "b": ("int8", (), b"g")}


def test_a_flipped_bit_fails_the_crc(tmp_path):
    path = save_weights(tmp_path / "m.ckpt", ARRAYS, crc=True)
    data = bytearray(path.read_bytes())
    data[200] ^= 1
    path.write_bytes(data)
    with pytest.raises(BridgeError, match=r"m\.ckpt is damaged"):
        read_all(path)


@pytest.mark.parametrize(
    ("data", "saying"),
    [
        (b"", "empty"),
        (record("a", [2], "Int8", b"ab")[:-1], "cut short"),
        (record("a", [3], "Int8", b"ab"), "has 2 bytes"),
        (record("a", [1 << 61] * 32, "Int8", b"ab"), "has 2 bytes"),
        (record("a", [-1], "Int8", b"a"), "impossible"),
        (record("a", [1] * 33, "Int8", b"a"), "too often"),
        (record("a", [1], "Int16", b"a") * 2, "do not fit together"),
        (b"".join(record(name, [1], "Int8", b"a") for name in "aba"), "more than once"),
        (record("__metadata__", [], "Int8", b"a"), "reserves"),
        (record("a", [2], "Int4", b"a"), "Int4"),
        (blob(1, blob(1, "a") + blob(3, b"")), "MapParameter"),
        (numbers(1, 5), "a number stands"),
        (b"\x0a" + varint(1 << 62), "cut short"),
        (b"\x0a" + b"\xff" * 30, "too long"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_a_malformed_ckpt_is_named(tmp_path, data, saying):
    (tmp_path / "m.ckpt").write_bytes(data)
    with pytest.raises(BridgeError, match=rf"m\.ckpt.*{saying}"):
        read_weight_file(tmp_path / "m.ckpt")


@pytest.mark.parametrize("name", ["weights.ckpt", "strategy.ckpt", "strategy.json"])
def test_mutated_files_raise_only_bridge_errors(tmp_path, name):
    path, rng = tmp_path / name, np.random.default_rng(0)
    is_weights = name.startswith("weights")
    save_weights(path, ARRAYS, record_bytes=64) if is_weights else save_strategy(path, 0, CUTS)
    original, survived = path.read_bytes(), 0
    for _ in range(600):
        start = rng.integers(len(original))
        noise = rng.choice(list(b'\x00\x01\x08\x0a\x12\x7f\x80\xff-019[]{}",'), rng.integers(3)).astype(np.uint8)
        path.write_bytes(original[:start] + noise.tobytes() + original[start + rng.integers(3) :])
        with suppress(BridgeError):
            read_all(path) if is_weights else read_strategy(path).merged()
            survived += 1
    assert 0 < survived < 600


@pytest.mark.parametrize("extension", [".ckpt", ".json"])
def test_a_merged_strategy_says_what_its_parts_did(tmp_path, extension):
    for stage in range(11):
        save_strategy(tmp_path / "parts" / f"{stage}{extension}", stage, {f"{n}.{stage}": c for n, c in CUTS.items()})
    parts = read_strategy(tmp_path / "parts")
    (tmp_path / "merged.ckpt").write_bytes(parts.merged())
    merged = read_strategy(tmp_path / "merged.ckpt")
    for strategy in (parts, merged):
        assert len(strategy.operators) == 11
        assert {name: listed.layout.cuts for name, listed in strategy.stages[10].items()} == {
            "a.10": (8, 1),
            "b.10": (4, 2),
            "c.10": (8,),
        }


@pytest.mark.parametrize("extension", [".ckpt", ".json"])
@pytest.mark.parametrize(
    ("cut", "extra", "saying"),
    [
        (Cut([2], [0]), {"field": 3}, "by hand or by field"),
        (Cut([2], [0]), {"param_split_shape": [3, 5]}, "by hand or by field"),
        (Cut([2], [1]), {}, "tensor map"),
        (Cut([2], [0, 0]), {}, "tensor map"),
        (Cut([0], [0]), {}, "device matrix"),
        (Cut([1 << 30, 1 << 30], [0]), {}, "device matrix"),
        (Cut([2, 2, 2], [0, 1], 2), {}, "against the devices' order"),
        (Cut([4, 2], [0], 3), {}, "optimizer shards"),
    ],
)
def test_a_layout_that_cannot_be_followed_is_refused(tmp_path, extension, cut, extra, saying):
    save_strategy(tmp_path / f"s{extension}", 0, {"a": cut}, **extra)
    with pytest.raises(BridgeError, match=rf"s\{extension}.*{saying}"):
        read_strategy(tmp_path)


def test_an_optimizer_step_must_be_the_spare_axis_stride(tmp_path):
    save_strategy(tmp_path / "s.json", 0, {"a": Cut([4, 2], [0], 2)}, opt_weight_shard_step=4)
    assert json.loads((tmp_path / "s.json").read_text())["parallel_layout_item"]["a"]["opt_weight_shard_step"] == 4
    with pytest.raises(BridgeError, match="optimizer step 4"):
        read_strategy(tmp_path)


def test_steps_are_numbers_and_a_suffix_is_matched_whole(tmp_path):
    for rank in range(11):
        (tmp_path / f"rank_{rank}").mkdir()
        for step in ("9_30", "11_1", "11_02"):
            (tmp_path / f"rank_{rank}" / f"llama2_7b_rank_{rank}-{step}.ckpt").touch()
    assert [file.name for file in rank_files(tmp_path, None)] == [f"llama2_7b_rank_{r}-11_02.ckpt" for r in range(11)]
    assert rank_files(tmp_path, "11_1")[0].name == "llama2_7b_rank_0-11_1.ckpt"
    with pytest.raises(BridgeError, match=r"no file of step 1_1.*11_2, 11_1, 9_30"):
        rank_files(tmp_path, "1_1")
    (tmp_path / "rank_3" / "llama2_7b_rank_3_1-9_30.ckpt").touch()
    with pytest.raises(BridgeError, match="rank_3 has several files"):
        rank_files(tmp_path, "9_30")

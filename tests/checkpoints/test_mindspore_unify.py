import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from mcore_bridge.checkpoints import mindspore_unify
from tests.support.mindspore import Cut, assert_same_arrays, random_cut, save_run, save_strategy, save_weights

ARRAYS = {name: np.random.default_rng(n).normal(size=(4, 6)) for n, name in enumerate(("a.w", "b.w", "adam_m.a.w"))}
STAGES = [dict.fromkeys(ARRAYS, Cut([2, 2], [0, -1]))]


def words(ranks, strategy, output):
    return "unify", "--mindspore_ckpt_dir", ranks, "--src_strategy_dirs", strategy, "--output_dir", output


def read_unified(folder):
    weight_map = json.loads((folder / "param_name_map.json").read_text())["weight_map"]
    return {name: load_file(folder / part)[name] for name, part in weight_map.items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "suffix", "flags"),
    [
        ("ms_mixtral_st_redundant", "2_1", ()),
        ("ms_mixtral_st_dedup", "12_1", ("--has_redundancy", "False", "--filter_out_param_prefix", "adam_")),
    ],
)
def test_it_writes_what_mindspore_did(cli, fixtures, tmp_path, name, suffix, flags):
    source, theirs = fixtures / name / "input", fixtures / name / "expected/unified"
    outcome = cli.ok(*words(source / "checkpoint", source / "strategy", tmp_path), "--file_suffix", suffix, *flags)
    ours = tmp_path / f"{suffix}_ckpt_convert/unified_safe"
    assert sorted(path.name for path in ours.iterdir()) == sorted(path.name for path in theirs.iterdir())
    for file in theirs.glob("*.safetensors"):
        # MindSpore puts rank 0's slices of the filtered tensors among the counters.
        expected = {k: v for k, v in load_file(file).items() if not (flags and k.startswith("adam_"))}
        assert_same_arrays(load_file(ours / file.name), expected)
        assert safe_open(ours / file.name, "np").metadata() == safe_open(file, "np").metadata()
    assert json.loads((ours / "param_name_map.json").read_text()) == json.loads(
        (theirs / "param_name_map.json").read_text()
    )
    assert outcome.err.count(" s\n") == 3 and "redundancy" not in outcome.out
    cli.ok("verify", ours.parent)


def test_ckpt_ranks_and_the_merged_strategy(cli, fixtures, tmp_path):
    source = fixtures / "ms_mixtral_ckpt_tp2pp2/input"
    expected = load_file(source.parent / "expected/merged/merged.safetensors")
    strategy = source / "strategy"
    cli.refuses(*words(source / "checkpoint", strategy, tmp_path), "--file_suffix", "2_1", saying="--format")
    for output in (tmp_path / "first", tmp_path / "second"):
        cli.ok(*words(source / "checkpoint", strategy, output), "--file_suffix", "2_1", "--format", "ckpt")
        merged = read_unified(output / "2_1_ckpt_convert/unified_safe")
        assert_same_arrays(merged, {name: array for name, array in expected.items() if "." in name})
        strategy = output / "2_1_ckpt_convert/merge_strategy/merge_strategy.ckpt"


@pytest.mark.parametrize("seed", range(40))
def test_any_rank_count_and_layout(cli, tmp_path, seed):
    rng = np.random.default_rng(seed)
    size, arrays, stages = int(rng.choice([1, 2, 3, 4, 6, 8, 12])), {}, [{} for _ in range(rng.integers(1, 4))]
    for number in range(6 * len(stages)):
        stages[number // 6][f"layer.{number}"], shape = random_cut(rng, size)
        arrays[f"layer.{number}"] = (100 * rng.normal(size=shape)).astype(rng.choice(["f2", "f4", "f8", "i4"]))
    extension = str(rng.choice(["ckpt", "safetensors"]))
    options = {"strategy": rng.choice([".ckpt", ".json"]), "dedup": rng if seed % 2 else None, "record_bytes": 40}
    cli.ok(*words(*save_run(tmp_path, arrays, stages, f".{extension}", **options), tmp_path), "--format", extension)
    assert_same_arrays(read_unified(tmp_path / "1_1_ckpt_convert/unified_safe"), arrays)


def test_an_earlier_result_is_replaced_only_by_a_whole_one(cli, tmp_path, monkeypatch):
    ranks, strategy = save_run(tmp_path / "run", ARRAYS, STAGES, ".ckpt", crc=True)
    command = (*words(ranks, strategy, tmp_path / "out"), "--format", "ckpt")
    unified = tmp_path / "out/1_1_ckpt_convert/unified_safe"
    with monkeypatch.context() as patch:
        patch.setattr(mindspore_unify, "PART_BYTES", 200)
        cli.ok(*command)
    assert len(list(unified.glob("part*"))) == 3
    assert_same_arrays(read_unified(unified), ARRAYS)
    before, file = contents(tmp_path / "out"), ranks / "rank_1/m_rank_1-1_1.ckpt"
    sound = file.read_bytes()
    file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))  # Found only once the writing has begun.
    cli.refuses(*command, saying=[file, "damaged"])
    assert contents(tmp_path / "out") == before
    file.write_bytes(sound)
    result = cli.ok(*command, "--filter_out_param_prefix", "adam_", "--max_process_num", "1", "--json").json
    assert result["skipped"] == {"matched by --filter_out_param_prefix": ["adam_m.a.w"]}
    assert [path.name for path in unified.glob("part*")] == ["part0.safetensors"]
    assert sorted(read_unified(unified)) == ["a.w", "b.w"]


def test_bad_flags_are_refused(cli, tmp_path):
    command = words(*save_run(tmp_path, ARRAYS, STAGES, step="11_1"), tmp_path / "out")
    cli.refuses(*command, saying=["no file of step 1_1", "m_rank_0-11_1.safetensors"])
    cli.refuses(*command, "--file_suffix", "../1_1", saying="<epoch>_<step>")
    cli.refuses(*command, "--max_process_num", "0", saying="at least 1")
    cli.refuses(*command, "--file_suffix", "11_1", "--filter_out_param_prefix", "a", "b", saying="No weight")
    cli.refuses(*command[:-2], saying="--output_dir")
    assert not (tmp_path / "out").exists()


def test_a_slice_that_no_rank_has_is_named(cli, tmp_path):
    ranks, strategy = save_run(tmp_path, ARRAYS, STAGES)
    for rank in (1, 3):
        file = ranks / f"rank_{rank}/m_rank_{rank}-1_1.safetensors"
        save_weights(file, {name: array for name, array in load_file(file).items() if name != "b.w"})
        if rank == 1:
            assert "without redundancy" in cli.ok(*words(ranks, strategy, tmp_path)).out
    cli.refuses(*words(ranks, strategy, tmp_path), saying=["b.w", file])


def test_whole_tensors_are_not_joined_to_themselves(cli, tmp_path):
    ranks, _ = save_run(tmp_path, ARRAYS, [dict.fromkeys(ARRAYS, Cut([4], [-1, -1]))])
    save_strategy(tmp_path / "cut.ckpt", 0, STAGES[0])
    cli.refuses(*words(ranks, tmp_path / "cut.ckpt", tmp_path), saying=["cut.ckpt", "integrated_save"])


def test_a_tensor_without_a_layout_is_kept_only_if_it_is_whole(cli, tmp_path):
    save_strategy(tmp_path / "partial.ckpt", 0, {"a.w": STAGES[0]["a.w"]})
    ranks, _ = save_run(tmp_path, ARRAYS, STAGES)
    cli.refuses(*words(ranks, tmp_path / "partial.ckpt", tmp_path), saying=["partial.ckpt has no layout"])
    save_run(tmp_path, ARRAYS, [dict.fromkeys(ARRAYS, Cut([4], [-1, -1])) | {"a.w": STAGES[0]["a.w"]}])
    cli.ok(*words(ranks, tmp_path / "partial.ckpt", tmp_path))
    assert_same_arrays(read_unified(tmp_path / "1_1_ckpt_convert/unified_safe"), ARRAYS)


def test_of_a_weight_that_stages_share_the_first_stages_is_taken(cli, tmp_path):
    stages = [{"a.w": Cut([2], [0, -1])}, {"a.w": Cut([2], [-1, 0]), "b.w": Cut([2], [-1, 0])}]
    ranks, strategy = save_run(tmp_path, ARRAYS | {"a.w": -ARRAYS["a.w"]}, stages)
    save_run(tmp_path, ARRAYS, stages[:1])
    cli.ok(*words(ranks, strategy, tmp_path))
    assert_same_arrays(read_unified(tmp_path / "1_1_ckpt_convert/unified_safe"), {n: ARRAYS[n] for n in stages[1]})

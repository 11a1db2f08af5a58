import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from mcore_bridge.checkpoints.sources import detect_format
from mcore_bridge.cli.convert_mindspore import main as script
from tests.support.mindspore import (
    Cut,
    assert_same_arrays,
    mindformers,
    parallel,
    save_run,
    save_strategy,
    save_weights,
)
from tests.support.models import assert_same_bits, load_model, read_json, read_tensors
from tests.support.torchrun import ROOT

FIXTURES = ["ms_mixtral_single", "ms_mixtral_ckpt_tp2pp2", "ms_mixtral_st_redundant", "ms_mixtral_st_dedup"]


def fuse(arrays, layout, kv_heads=4):
    fused = dict(arrays)
    for name in arrays:
        for target, parts in (("w_qkv", ("wq", "wk", "wv")), ("w_gate_hidden", ("w1", "w3"))):
            if f".{parts[0]}." in name:
                pieces = [fused.pop(name.replace(parts[0], part)) for part in parts]
                groups = 1 if layout == "concatenated" else kv_heads if target == "w_qkv" else len(pieces[0])
                rest = pieces[0].shape[1:]
                joined = np.concatenate([piece.reshape(groups, -1, *rest) for piece in pieces], axis=1)
                fused[name.replace(parts[0], target)] = joined.reshape(-1, *rest)
    return fused


@pytest.fixture
def model(tiny):
    return lambda variant: tiny(variant, dtype=torch.float32)


@pytest.fixture
def run(model, tmp_path):
    """A Llama at DP2 x TP2 x PP2, and the words that convert it."""
    arrays = mindformers(model("llama"))
    ranks, strategy = save_run(tmp_path / "run", arrays, parallel(arrays, 2, 2, 2))
    return ranks, strategy, ("convert", ranks, tmp_path / "hf", "--model", model("llama"), "--strategy_dir", strategy)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize("name", FIXTURES)
def test_what_mindspore_wrote_converts_exactly(cli, fixtures, tmp_path, name):
    source, expected = shutil.copytree(fixtures / name / "input", tmp_path / "input"), fixtures / name / "expected"
    (tmp_path / "config").mkdir()
    shutil.copy(expected / "config.json", tmp_path / "config")
    flags = ["--model", tmp_path / "config"]
    if (source / "strategy").exists():
        flags += ["--strategy_dir", source / "strategy"]
    before = listing(source)
    result = cli.ok("convert", source, tmp_path / "hf", *flags, "--json").json
    assert listing(source) == before
    assert (result["source_format"], result["warnings"]) == ("mindspore", [])
    assert "step_num" in result["skipped"]["optimizer and other training state"]
    assert_same_bits(tmp_path / "hf", expected)
    load_model(tmp_path / "hf")
    cli.ok("verify", source, expected, *flags)
    assert cli.ok("inspect", source, *flags, "--json").json["family"] == "mixtral"


def test_file_suffix_picks_an_earlier_step(cli, fixtures, tmp_path):
    source, expected = fixtures / "ms_mixtral_st_dedup/input", fixtures / "ms_mixtral_st_dedup/expected"
    flags = ("--model", expected, "--strategy_dir", source / "strategy", "--file_suffix", "2_1")
    cli.ok("convert", source / "checkpoint", tmp_path / "hf", *flags)
    assert_same_bits(tmp_path / "hf", {name: -tensor for name, tensor in read_tensors(expected).items()})


@pytest.mark.parametrize("name", FIXTURES[2:])
def test_mindspores_unified_folder_is_a_source(cli, fixtures, name):
    cli.ok("verify", fixtures / name / "expected/unified", fixtures / name / "expected")


@pytest.mark.parametrize(
    ("variant", "sizes", "options"),
    [
        ("mixtral", (3, 4, 2), {"extension": ".ckpt", "record_bytes": 200, "crc": True}),
        ("mixtral", (2, 1, 4, True), {"strategy": ".json", "dedup": np.random.default_rng(0)}),
        ("llama-biases", (2, 2, 1, True), {"dedup": np.random.default_rng(1)}),
        ("qwen2", (1, 2, 2), {"strategy": ".json", "extension": ".ckpt"}),
    ],
)
def test_each_family_at_other_sizes(cli, model, tmp_path, variant, sizes, options):
    arrays = mindformers(model(variant))
    ranks, strategy = save_run(tmp_path, arrays, parallel(arrays, *sizes), **options)
    flags = ("--model", model(variant), "--strategy_dir", strategy)
    cli.ok("convert", ranks, tmp_path / "hf", *flags)
    assert_same_bits(tmp_path / "hf", model(variant))
    cli.ok("convert", ranks, tmp_path / "mcore", "--to_mcore", *flags)
    assert detect_format(str(tmp_path / "mcore")) == "torch_dist"
    cli.ok("verify", tmp_path / "mcore", model(variant))


@pytest.mark.parametrize("layout", ["concatenated", "interleaved"])
def test_a_fused_layout_is_asked_for_and_then_followed(cli, model, tmp_path, layout):
    arrays = fuse(mindformers(model("qwen2")), layout)
    ranks, strategy = save_run(tmp_path, arrays, parallel(arrays, 1, 2, 1))
    words = ("convert", ranks, tmp_path / "hf", "--model", model("qwen2"), "--strategy_dir", strategy)
    cli.refuses(*words, saying=["is fused", "--fused_layout concatenated", "--fused_layout interleaved"])
    cli.ok(*words, "--fused_layout", layout)
    assert_same_bits(tmp_path / "hf", model("qwen2"))


@pytest.mark.parametrize("extension", [".ckpt", ".safetensors"])
def test_one_file_or_its_folder_with_a_tied_copy(cli, model, tmp_path, extension):
    arrays = mindformers(model("qwen2"))
    arrays["lm_head.weight"] = arrays["model.tok_embeddings.embedding_weight"]
    file = save_weights(tmp_path / "ms" / f"qwen{extension}", arrays)
    shutil.copy(model("qwen2") / "config.json", file.parent)
    for number, source in enumerate((file, file.parent)):
        cli.ok("convert", source, tmp_path / str(number))
        assert_same_bits(tmp_path / str(number), model("qwen2"))


def test_a_stray_ckpt_does_not_hide_a_hugging_face_model(own):
    folder = own("llama")
    save_weights(folder / "other.ckpt", {"a": np.zeros(1)})
    assert detect_format(str(folder)) == "huggingface"


def test_unknown_tensors_and_transposed_experts_are_refused(cli, model, tmp_path):
    arrays = mindformers(model("mixtral"))
    words = ("convert", tmp_path / "m.ckpt", tmp_path / "hf", "--model", model("mixtral"))
    save_weights(tmp_path / "m.ckpt", {n: a.swapaxes(1, 2) if a.ndim == 3 else a for n, a in arrays.items()})
    cli.refuses(*words, saying="use_gmm")
    save_weights(tmp_path / "m.ckpt", arrays | {"model.extra.weight": np.ones(3, np.float32)})
    cli.refuses(*words, saying=["model.extra.weight", "--skip"])
    assert cli.ok(*words, "--skip", "*.extra.*", "--json").json["skipped"] == {
        "matched by --skip": ["model.extra.weight"]
    }


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_a_missing_rank_is_named(cli, run, rank):
    ranks, _, words = run
    shutil.rmtree(ranks / f"rank_{rank}")
    cli.refuses(*words, saying=f"{ranks / f'rank_{rank}'} is missing")


def test_mixed_steps_are_named(cli, run):
    ranks, _, words = run
    old = ranks / "rank_5/m_rank_5-1_1.safetensors"
    newer = save_weights(old.with_name("m_rank_5-1_2.safetensors"), load_file(old) | {"step_num": np.array(2)})
    cli.refuses(*words, saying=[ranks / "rank_0", newer, "--file_suffix: 1_1"])
    newer.replace(old)
    cli.refuses(*words, saying=[old, "different steps"])


def test_ranks_need_their_strategy(cli, run):
    _, strategy, words = run
    cli.refuses(*words[:-2], saying="--strategy_dir")
    for rank in range(4):
        (strategy / f"ckpt_strategy_rank_{rank + 4}.ckpt").rename(strategy / f"{rank}.away")
    cli.refuses(*words, saying=[strategy, "m_rank_4-1_1.safetensors", "ckpt_strategy_rank_4.ckpt"])
    for rank in range(4):
        (strategy / f"{rank}.away").replace(strategy / f"ckpt_strategy_rank_{rank}.ckpt")
    cli.refuses(*words, saying=[strategy, "pipeline stage 0"])


@pytest.mark.parametrize(
    ("sizes", "extension", "saying"),
    [
        ((4, 1, 2), ".ckpt", "but it differs"),
        ((4, 1, 2), ".json", "holds a slice of shape"),
        ((2, 2, 1), ".ckpt", "describes 4 ranks"),
        ((1, 8, 1), ".ckpt", "is missing"),
    ],
)
def test_another_runs_strategy_is_named(cli, model, run, tmp_path, sizes, extension, saying):
    arrays = mindformers(model("llama"))
    _, other = save_run(tmp_path / "other", arrays, parallel(arrays, *sizes), strategy=extension)
    cli.refuses(*run[2][:-1], other, saying=[other, saying])
    assert not (tmp_path / "hf").exists()


def test_a_strategy_with_other_stages_is_named(cli, model, run, tmp_path):
    arrays = mindformers(model("llama"))
    first, last = parallel(arrays, 2, 2, 2)
    _, other = save_run(tmp_path / "other", arrays, [last, first])
    cli.refuses(*run[2][:-1], other, saying=[other, "hold none of them"])
    last["model.layers.1.ffn_norm.weight"] = first.pop("model.layers.1.ffn_norm.weight")
    save_run(tmp_path / "other", arrays, [first, last])
    cli.refuses(*run[2][:-1], other, saying=[other, "m_rank_0-1_1.safetensors", "another stage"])


def test_strategy_files_of_two_runs_are_named(cli, run):
    _, strategy, words = run
    save_strategy(strategy / "stale.ckpt", 0, {"model.layers.0.attention.wq.weight": Cut([4], [0, -1])})
    cli.refuses(*words, saying=[strategy / "stale.ckpt", "different runs"])


def test_copies_that_drifted_by_rounding_give_a_warning(cli, model, run, tmp_path):
    ranks, _, words = run
    file, name = ranks / "rank_2/m_rank_2-1_1.safetensors", "model.layers.0.attention.wq.weight"
    held = load_file(file)
    save_weights(file, held | {name: np.nextafter(held[name], np.float32(9))})
    (warning,) = cli.ok(*words, "--json").json["warnings"]
    assert name in warning
    assert_same_bits(tmp_path / "hf", model("llama"))


def test_the_script_writes_weights_without_a_config(run, model, tmp_path, capsys):
    ranks, strategy, _ = run
    words = ["--mindspore_ckpt_path", str(ranks), "--strategy_dir", str(strategy), "--torch_ckpt_dir"]
    assert script([*words, str(tmp_path / "bare")]) == 0
    assert "No config.json" in capsys.readouterr().out
    assert_same_bits(tmp_path / "bare", model("llama"))
    halved = {name: tensor.bfloat16() for name, tensor in read_tensors(model("llama")).items()}
    for code in (0, 2):
        assert script([*words, str(tmp_path / "one/llama.safetensors"), "--dtype", "bf16"]) == code
    assert [path.name for path in (tmp_path / "one").iterdir()] == ["llama.safetensors"]
    assert_same_bits(tmp_path / "one", halved)
    assert script([*words, str(tmp_path / "full"), "--dtype", "bf16", "--model", str(model("llama"))]) == 0
    assert_same_bits(tmp_path / "full", halved)
    assert read_json(tmp_path / "full/config.json")["dtype"] == "bfloat16"
    assert script([*words, str(ranks / "hf")]) == 2
    assert script([*words, str(tmp_path / "wrong.safetensors"), "--model", str(model("qwen2"))]) == 2


def test_the_scripts_import_no_deep_learning_library(run, model, tmp_path):
    ranks, strategy, _ = run
    commands = {
        "unified_safetensors": ("--mindspore_ckpt_dir", ranks, "--src_strategy_dirs", strategy, "--output_dir", "."),
        "convert_mindspore": ("--mindspore_ckpt_path", "1_1_ckpt_convert", "--torch_ckpt_dir", "hf"),
    }
    for name, words in commands.items():
        command = [sys.executable, "-X", "importtime", ROOT / f"scripts/{name}.py", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr[-2000:]
        imported = set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))
        assert "numpy" in imported and not imported & {"torch", "mindspore", "transformers"}
    assert_same_arrays(load_file(tmp_path / "hf/model.safetensors"), load_file(model("llama") / "model.safetensors"))

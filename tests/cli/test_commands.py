import subprocess
import sys
from dataclasses import fields

import pytest

from mcore_bridge import ExportArguments
from mcore_bridge.cli.parser import parse
from mcore_bridge.registry import FAMILIES
from tests.support import torch_dist
from tests.support.models import read_tensors
from tests.support.torchrun import ROOT


def test_every_field_is_a_flag_in_both_spellings():
    samples = {
        "config_from": "run",
        "transformer_impl": "local",
        "layer_keys": "numbered",
        "recompute_granularity": "full",
        "via": "model",
        "quant_method": "fp8",
        "dialect": "swift",
        "fused_layout": "interleaved",
    }
    for option in fields(ExportArguments):
        for spelling in (option.name, option.name.replace("_", "-")):
            assert option.name in parse(["export", f"--{spelling}", samples.get(option.name, "1")])


@pytest.mark.parametrize(
    ("words", "value"),
    [("--dry_run A B", True), ("A --dry-run B", True), ("A B --dry_run False", False), ("--dry_run true A B", True)],
)
def test_a_boolean_is_bare_or_has_a_value(words, value):
    flags = parse(["convert", *words.split()])
    assert (flags.dry_run, flags.source, flags.output_dir) == (value, "A", "B")


def test_the_flags_follow_the_parallel_sizes(cli, tiny, tmp_path):
    sizes = ["--tensor_model_parallel_size", 4, "--expert-model-parallel-size", 3]
    flags = cli.ok("convert", tiny("mixtral"), tmp_path / "out", *sizes, "--json").json["megatron_flags"]
    expected = {"--tensor-model-parallel-size 4", "--expert-model-parallel-size 3", "--padded-vocab-size 512"}
    assert expected | {"--sequence-parallel", "--moe-grouped-gemm", "--norm-epsilon 0.001", "--bf16"} <= set(flags)
    cli.refuses("convert", tiny("mixtral"), "--tensor_model_parallel_size", 3, saying="Sizes that work: 1, 2, 4.")


def test_inspect(cli, tiny, mcore):
    size = sum(tensor.nbytes for tensor in read_tensors(tiny("mixtral")).values())
    source = cli.ok("inspect", tiny("mixtral"), "--json").json
    assert (source["format"], source["family"], source["bytes"]) == ("huggingface", "mixtral", size)
    root = mcore("granitemoe", layer_keys="numbered", transformer_impl="local")
    converted = cli.ok("inspect", root, "--json").json
    assert (converted["format"], converted["family"], list(converted["dtypes"])) == (
        "torch_dist",
        "granitemoe",
        ["bfloat16"],
    )
    assert (converted["layout"]["layer_keys"], converted["layout"]["transformer_impl"]) == ("numbered", "local")
    torch_dist.forget_config(root)
    out = cli.ok("inspect", root).out
    assert "unknown" in out and "multipliers" in out


def test_families(cli):
    assert [row["model_type"] for row in cli.ok("families", "--json").json["families"]] == list(FAMILIES)
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in cli.ok("families").out


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("convert /no/such/folder", "/no/such/folder does not exist"),
        ("convert / --to_hf", "not a checkpoint"),
        ("export --to_hf", "Nothing to convert"),
        ("export --modle x", "--modle"),
        ("export --to_hf=maybe", "true or false"),
        ("verify / --logits", "Name the second"),
        ("export --model x --fp8_recipe blockwise", "--fp8_recipe is ms-swift's"),
        ("transmute", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line_and_one_json_object(cli, words, saying):
    outcome = cli.refuses(*words.split(), "--json", saying=saying)
    assert len(outcome.err.splitlines()) == 1
    assert outcome.json["ok"] is False and saying in outcome.json["error"]


@pytest.mark.slow
def test_the_script_prints_only_its_json(tiny, tmp_path):
    flags = ["--model", tiny("mixtral"), "--output_dir", tmp_path / "out", "--test_convert_precision", "--json"]
    done = subprocess.run([sys.executable, ROOT / "scripts/export.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith('{\n  "ok": true')
    assert all(line.endswith(("so far", "s left")) for line in done.stderr.splitlines()), done.stderr

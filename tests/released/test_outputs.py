"""What earlier releases wrote keeps opening. `make.py` adds a release's folder, which then never changes."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import with_adapter
from tests.support.models import assert_close, assert_same_bits, load_model, read_json

HERE = Path(__file__).parent
MANIFEST = "mcore_bridge_manifest.json"
OUTPUTS = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.glob(f"*/*/*/{MANIFEST}"))
MODELS = sorted({output.rpartition("/")[0] for output in OUTPUTS if "/adapter/" not in output})
RELEASES = sorted({output.partition("/")[0] for output in OUTPUTS})


@pytest.fixture
def stored(tmp_path):
    """`stored(name)` is a copy of that folder."""
    return lambda name: shutil.copytree(HERE / name, tmp_path / name)


def assert_computes_as_the_original(model, folder):
    expected = load_file(folder / "expected.safetensors")
    with torch.no_grad():
        assert_close(model(expected["tokens"]).logits, expected["logits"])


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_first_release_is_here():
    assert len([output for output in OUTPUTS if output.startswith("0.1.0/")]) == 12


@pytest.mark.parametrize("output", OUTPUTS)
def test_its_manifest_passes_it_until_a_bit_changes(cli, stored, output):
    folder = stored(output)
    cli.ok("verify", folder)
    weights = min(path for path in folder.rglob("*") if path.suffix in (".distcp", ".safetensors"))
    *kept, last = weights.read_bytes()
    weights.write_bytes(bytes([*kept, last ^ 1]))
    assert cli("verify", folder).code == 1


@pytest.mark.parametrize("model", MODELS)
def test_a_model_converts_from_either_format(cli, stored, model):
    folder = stored(model)
    megatron, huggingface = folder / "megatron", folder / "huggingface"
    cli.ok("verify", megatron, huggingface)
    cli.ok("convert", huggingface, folder / "again")
    apart = {name: t for name, t in load_file(folder / "expected.safetensors").items() if name.startswith("projector")}
    for source in (megatron, folder / "again"):
        back = source.with_name(f"from-{source.name}")
        assert not cli.ok("convert", source, back, "--json").json["warnings"]
        assert_same_bits(back, huggingface)
        assert_computes_as_the_original(load_model(back), folder)
        assert {name for name in files_of(huggingface) if not name.startswith("model")} <= files_of(back)
        if apart:
            assert_same_bits(back / "outside_model", apart)


@pytest.mark.oracle
@pytest.mark.parametrize("model", [model for model in MODELS if "swift" not in model])  # Only ms-swift runs those.
def test_a_checkpoint_gives_those_logits_in_megatron(cli, stored, model):
    folder = stored(model)
    cli.ok("verify", folder / "huggingface", folder / "megatron", "--logits")


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", ["megatron", "peft"])
def test_an_adapter_merges_and_converts(cli, stored, release, kind):
    folder, base = stored(f"{release}/adapter"), stored(f"{release}/dense/huggingface")
    flags = "--model", base, "--to_hf", "--torch_dtype", "float32"
    cli.ok("convert", folder / kind, folder / "merged", *flags)
    assert_computes_as_the_original(load_model(folder / "merged"), folder)
    if kind == "peft":
        cli.ok("convert", folder / kind, folder / "again", "--model", base)
    cli.ok("convert", folder / ("again" if kind == "peft" else kind), folder / "back", *flags, "--merge_lora", "false")
    assert_computes_as_the_original(with_adapter(base, folder / "back"), folder)


@pytest.mark.parametrize("release", RELEASES)
def test_args_json_still_gives_its_settings(cli, stored, release):
    folder = stored(f"{release}/adapter")
    cli.refuses("convert", folder / "megatron", folder / "never", saying="/models/originals/dense")
    base = stored(f"{release}/dense/huggingface")
    cli.ok("convert", folder / "megatron", folder / "back", "--model", base, "--merge_lora", "false")
    before, now = (read_json(folder / name / "args.json") for name in ("megatron", "back"))
    assert all(now[key] == before[key] for key in ("tuner_type", "lora_rank", "lora_alpha", "use_rslora"))


@pytest.mark.parametrize("output", OUTPUTS)
def test_exist_ok_replaces_it_and_keeps_the_users_files(cli, stored, tiny, tmp_path, output):
    folder, release = stored(output), output.partition("/")[0]
    (folder / "notes.txt").write_text("mine")
    flags = ["--to_mcore" if folder.name == "megatron" else "--to_hf"]
    if "/adapter/" in output:
        other = stored(f"{release}/adapter/{'peft' if folder.name == 'megatron' else 'megatron'}")
        source, flags = other, [*flags, "--model", stored(f"{release}/dense/huggingface"), "--merge_lora", "false"]
    else:
        source = tiny("llama")
        if folder.name == "huggingface":
            source = cli.ok("convert", source, tmp_path / "source", "--json").json["output_dir"]
    cli.ok("convert", source, tmp_path / "fresh", *flags)
    cli.ok("convert", source, folder, *flags, "--exist_ok")
    assert files_of(folder) == files_of(tmp_path / "fresh") | {"notes.txt"}
    for name in files_of(tmp_path / "fresh"):
        assert (folder / name).read_bytes() == (tmp_path / "fresh" / name).read_bytes(), name

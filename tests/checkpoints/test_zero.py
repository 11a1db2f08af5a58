"""The ZeRO and XTuner checkpoints that the real tools wrote, through the command line."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from mcore_bridge.checkpoints.checkpoint import OpenOptions
from mcore_bridge.checkpoints.sources import open_checkpoint
from tests.support.models import assert_config_kept, assert_same_bits, edit_json, load_model, read_json, read_tensors
from tests.support.zero import write_zero

WHOLE_MODELS = ["zero2", "zero3", "mmengine_zero3"]


def expected_of(fixture):
    tensors = load_file(fixture / "expected/model.safetensors")
    tensors = {name.removeprefix("llm."): tensor for name, tensor in tensors.items()}
    if read_json(fixture / "expected/config.json")["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    return tensors


def config_only(fixture, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(fixture / "expected/config.json", tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", WHOLE_MODELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fixture(cli, fixtures, tmp_path, name, dtype):
    flags = ["--model", config_only(fixtures / name, tmp_path)]
    flags += ["--torch_dtype", dtype] if dtype == "float32" else []
    cli.ok("convert", fixtures / name / "input", tmp_path / "hf", *flags)
    expected = {key: tensor.to(getattr(torch, dtype)) for key, tensor in expected_of(fixtures / name).items()}
    assert_same_bits(tmp_path / "hf", expected)
    assert read_json(tmp_path / "hf/config.json")["dtype"] == dtype
    load_model(tmp_path / "hf")


def test_fixture_agrees_with_what_its_hook_saved(cli, fixtures):
    fixture = fixtures / "mmengine_zero3"
    cli.ok("verify", fixture / "input/iter_2.pth", fixture / "expected/hook_bf16.safetensors")


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_verify_and_inspect_need_no_config(cli, fixtures, tmp_path, name):
    source = fixtures / name / "input"
    bare = shutil.copy(fixtures / name / "expected/model.safetensors", tmp_path)
    cli.ok("verify", source, bare, "--master_weights")
    assert cli("verify", source, bare).code == 1
    summary = cli.ok("inspect", source, "--json").json
    assert summary["layout"] == {"zero_stage": int(name[-1]), "ranks": int(name[-1]), "step": 2}
    assert summary["dtypes"] == {"bfloat16": 21} and "--model" in summary["problem"]
    cli.refuses("convert", source, tmp_path / "hf", saying="--model")


def test_to_megatron(cli, fixtures, tmp_path):
    fixture = fixtures / "zero3"
    flags = ("--model", fixture / "expected", "--torch_dtype", "float32", "--to_mcore")
    cli.ok("convert", fixture / "input", tmp_path / "mcore", *flags)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "hf")
    assert_same_bits(tmp_path / "hf", expected_of(fixture))


@pytest.mark.parametrize("source", ["input", "input/state_dict.safetensors"])
def test_xtuner_fixture(cli, fixtures, tmp_path, source):
    fixture = fixtures / "xtuner_moe_shard"
    cli.ok("convert", fixture / source, tmp_path / "hf")
    assert_same_bits(tmp_path / "hf", expected_of(fixture))
    assert_config_kept(tmp_path / "hf", fixture / "expected")
    load_model(tmp_path / "hf")


def test_lora_fixture_opens_as_its_base_and_its_adapter(fixtures):
    fixture = fixtures / "zero3_lora"
    config = fixture / "expected/adapter_config.json"
    options = OpenOptions(str(fixture / "base"), master_weights=True, adapter_config=str(config))
    opened = open_checkpoint(str(fixture / "input"), options)

    def values(store):
        return {name: torch.from_numpy(store.read(name)).view(torch.float32) for name in store.tensors}

    assert_same_bits(values(opened.weights), {k: v.float() for k, v in read_tensors(fixture / "base").items()})
    factors = {name.replace(".default", ""): tensor for name, tensor in expected_of(fixture).items()}
    assert_same_bits(values(opened.adapter.tensors), factors)
    assert opened.adapter.config == read_json(config)


def test_lora_fixture_asks_for_what_it_lacks(cli, fixtures, tmp_path):
    fixture = fixtures / "zero3_lora"
    command = ("convert", fixture / "input", tmp_path / "hf")
    cli.refuses(*command, "--model", fixture / "base", saying="--adapter_config")
    flags = ("--model", config_only(fixture, tmp_path), "--adapter_config", fixture / "expected")
    cli.refuses(*command, *flags, saying=["model.embed_tokens.weight", "has no weights"])
    summary = cli.ok("inspect", fixture / "input", "--json").json
    assert summary["tensors"] == 12 and "--adapter_config" in summary["problem"]


def test_a_complete_checkpoint_is_not_filled_up_from_a_larger_model(cli, tiny, tmp_path):
    trained = {name: tensor.float() for name, tensor in read_tensors(tiny("llama", num_hidden_layers=2)).items()}
    save = write_zero(tmp_path / "save", 3, 5, [trained])
    cli.refuses("convert", save, tmp_path / "hf", "--model", tiny("llama"), saying="lacks tensors")


def test_a_trainers_folder_is_its_finished_model_and_its_save_takes_the_config(cli, own, tmp_path):
    folder = own("llama")
    masters = {name: tensor.float() + 1e-4 for name, tensor in read_tensors(folder).items()}
    write_zero(folder / "global_step3", 2, 3, [masters])
    (folder / "latest").write_text("global_step3")
    assert cli.ok("inspect", folder, "--json").json["format"] == "huggingface"
    cli.ok("convert", folder / "global_step3", tmp_path / "hf", "--torch_dtype", "float32")
    assert_same_bits(tmp_path / "hf", masters)
    edit_json(folder / "config.json", model_type="unheard_of")
    cli.ok("verify", folder / "global_step3", tmp_path / "hf", "--master_weights")


def test_reading_imports_neither_torch_nor_deepspeed(tiny, tmp_path):
    masters = {name: tensor.float() for name, tensor in read_tensors(tiny("llama")).items()}
    words = ["convert", write_zero(tmp_path / "save", 3, 2, [masters]), tmp_path / "hf", "--model", tiny("llama")]
    code = (
        "import sys; from mcore_bridge.cli.main import main; "
        "assert main(sys.argv[1:]) == 0 and not {'torch', 'deepspeed', 'mmengine'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, *words], check=True, timeout=120)
    assert_same_bits(tmp_path / "hf", tiny("llama"))


def test_lora_fixture_merges_as_peft_does_or_gives_its_adapter(cli, fixtures, tmp_path):
    fixture = fixtures / "zero3_lora"
    flags = ("--model", fixture / "base", "--adapter_config", fixture / "expected", "--torch_dtype", "float32")
    cli.ok("convert", fixture / "input", tmp_path / "merged", *flags)
    merged = load_file(fixture / "expected/merged_fp32.safetensors")
    torch.testing.assert_close(read_tensors(tmp_path / "merged"), merged, rtol=1e-6, atol=1e-7)  # BLAS may round.
    load_model(tmp_path / "merged")
    cli.ok("convert", fixture / "input", tmp_path / "adapter", *flags, "--merge_lora", "false")
    factors = {name.replace(".default", ""): tensor for name, tensor in expected_of(fixture).items()}
    assert_same_bits(tmp_path / "adapter", factors)

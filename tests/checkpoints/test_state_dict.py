"""State dicts that training code saved, with whatever it had wrapped around the model."""

import json
import shutil
from fnmatch import fnmatch

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from mcore_bridge.checkpoints.checkpoint import OpenOptions
from mcore_bridge.checkpoints.sources import open_checkpoint
from tests.support.models import (
    FAMILY_VARIANTS,
    assert_close,
    assert_same_bits,
    load_model,
    read_json,
    read_tensors,
    sampled,
)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.fixture
def convert(cli, tiny, tmp_path):
    """Saves a value with torch and converts it. With `saying`, that has to be refused."""

    def run(value, *flags, model="llama", saying=None):
        torch.save(value, tmp_path / "state.pth")
        words = ("convert", tmp_path / "state.pth", tmp_path / "hf", "--model", tiny(model), "--json", *flags)
        return cli.refuses(*words, saying=saying) if saying else cli.ok(*words).json

    return run


@pytest.mark.parametrize("variant", sampled([*FAMILY_VARIANTS, "qwen3_moe-mixed"]))
def test_the_state_dict_of_a_live_model(convert, tiny, tmp_path, variant):
    """It has tied copies, and experts as transformers holds rather than saves them."""
    model = load_model(tiny(variant))
    wide = {name: tensor for name, tensor in model.state_dict().items() if (tensor.bfloat16() != tensor).any()}
    result = convert(model.bfloat16().state_dict() | wide, model=variant)
    assert not any("left out" in note for note in result["notes"])
    assert_same_bits(tmp_path / "hf", tiny(variant))


@pytest.mark.parametrize(
    "prefix, nest",
    [
        ("", "model"),
        ("llm.", "state_dict"),
        ("module.", "module"),
        ("model.", "model_state_dict"),
        ("a._orig_mod.", ""),
    ],
)
def test_prefixes_and_nesting(convert, tiny, tmp_path, prefix, nest):
    outside = {"projector.model.0.weight": torch.rand(3, 2), "vision.model.layers.0.weight": torch.rand(4)}
    tensors = prefixed(prefix, read_tensors(tiny("llama"))) | outside
    result = convert({nest: tensors, "optimizer": {"moment": torch.rand(2)}} if nest else tensors | {"optimizer": 1})
    assert result["skipped"] == {"not a tensor of the model": ["optimizer"]}
    assert not any("left out" in note for note in result["notes"])
    assert_same_bits(tmp_path / "hf", tiny("llama"))
    assert_same_bits(tmp_path / "hf/outside_model", outside)


def test_views_and_parameters(convert, tiny, tmp_path):
    tensors = read_tensors(tiny("llama"))
    views = {name: torch.stack([tensor.t() + 1, tensor.t()])[1].t() for name, tensor in tensors.items()}
    convert({name: torch.nn.Parameter(view) for name, view in views.items()})
    assert_same_bits(tmp_path / "hf", tensors)


def test_safetensors_with_a_prefix_go_to_hugging_face(cli, own, tiny, tmp_path):
    folder = own("qwen2")
    save_file(prefixed("llm.", read_tensors(folder)), folder / "model.safetensors")
    assert cli.ok("convert", folder, tmp_path / "hf", "--json").json["source_format"] == "state_dict"
    assert_same_bits(tmp_path / "hf", tiny("qwen2"))


def test_two_models_are_not_chosen_between(convert, tiny, tmp_path):
    tensors = read_tensors(tiny("llama"))
    both = prefixed("student.", tensors) | prefixed("teacher.", {name: value + 1 for name, value in tensors.items()})
    convert(both, saying=["'student.', 'teacher.'", "--skip"])
    convert(both, "--skip", "teacher.*")
    assert_same_bits(tmp_path / "hf", tensors)


def test_what_was_left_out_comes_from_the_model_and_is_reported(convert, tiny, tmp_path):
    head = {"lm_head.weight": torch.rand(203, 32).bfloat16()}
    result = convert(prefixed("llm.", head))
    assert any("left out" in note and "model.embed_tokens.weight" in note for note in result["notes"])
    assert_same_bits(tmp_path / "hf", read_tensors(tiny("llama")) | head)


@pytest.mark.parametrize(
    "value, saying",
    [
        (torch.nn.Linear(2, 2), "rather than the model itself"),
        ({"epoch": 3, "weights": {"a": torch.ones(1)}}, "Its keys: epoch, weights"),
        ({"layers.0.attention.wq.weight": torch.ones(2)}, "It holds layers.0.attention.wq.weight"),
        ({"lm_head.weight": torch.ones(203, 32, device="meta")}, "lm_head.weight is a distributed"),
        ({"model.layers.0.mlp.unknown": torch.ones(2)}, "no place for: model.layers.0.mlp.unknown"),
        ({"model.layers.0.mlp.experts.0.w1w3": torch.ones(2, 5, 3)}, "not that of an XTuner shard"),
    ],
)
def test_what_is_no_state_dict_of_this_model_never_becomes_the_base_model(convert, value, saying):
    convert(value, saying=saying)


def test_the_format_before_zip_archives_is_named(cli, tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    cli.refuses("inspect", tmp_path / "old.pt", saying="torch 1.5")


@pytest.mark.parametrize("per_shard", [1, 4, 12])
@pytest.mark.parametrize(
    "variant, block, names",
    [("mixtral", "block_sparse_moe", ("w1", "w3", "w2")), ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj"))],
)
def test_xtuner_shards_of_any_size(convert, tiny, tmp_path, variant, block, names, per_shard):
    tensors = read_tensors(tiny(variant))
    for experts in (f"model.layers.{layer}.{block}.experts" for layer in range(4)):
        gate, up, down = (torch.stack([tensors.pop(f"{experts}.{e}.{n}.weight") for e in range(12)]) for n in names)
        for kind, stack in (("w1w3", torch.cat([gate, up], 1)), ("w2", down)):
            tensors |= {f"{experts}.{at}.{kind}": shard for at, shard in enumerate(stack.split(per_shard))}
    result = convert(prefixed("llm.", tensors), model=variant)
    assert not any("left out" in note for note in result["notes"])
    assert_same_bits(tmp_path / "hf", tiny(variant))


def test_adapters_get_the_names_that_peft_saves(convert, tiny, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens", "v_proj"], use_dora=True, modules_to_save=["lm_head"])
    model = peft.get_peft_model(load_model(tiny("llama")), config, adapter_name="mine")
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    torch.save(model.state_dict(), tmp_path / "mine/state.pt")
    opened = open_checkpoint(str(tmp_path / "mine/state.pt"), OpenOptions(str(tiny("llama"))))
    assert opened.adapter.tensors.tensors.keys() == read_tensors(tmp_path / "mine").keys()
    assert opened.weights.tensors.keys() == read_tensors(tiny("llama")).keys()
    model.add_adapter("second", config)
    convert(model.state_dict(), saying="several adapters: mine, second")
    torch.save(model.state_dict(), tmp_path / "two.pt")
    options = OpenOptions(str(tiny("llama")), adapter_config=str(tmp_path / "mine"))
    chosen = open_checkpoint(str(tmp_path / "two.pt"), options)
    assert chosen.adapter.tensors.tensors.keys() == opened.adapter.tensors.tensors.keys()
    assert "second too. Only mine is used" in chosen.account.warnings[0]


@pytest.fixture
def bin_folder(own):
    def make(shards, index=True):
        folder = own("qwen2")
        tensors, weight_map = load_model(folder).bfloat16().state_dict(), {}
        (folder / "model.safetensors").unlink()
        for at in range(shards):
            file = f"pytorch_model-{at + 1:05d}-of-{shards:05d}.bin" if shards > 1 else "pytorch_model.bin"
            part = dict(list(tensors.items())[at::shards])
            torch.save(part, folder / file)
            weight_map |= dict.fromkeys(part, file)
        if index:
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
        torch.save({"learning_rate": 1}, folder / "training_args.bin")
        return folder

    return make


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("index", [True, False])
def test_a_folder_of_bin_files_is_a_hugging_face_model(cli, bin_folder, tiny, tmp_path, shards, index):
    folder = bin_folder(shards, index)
    result = cli.ok("convert", folder, tmp_path / "mcore", "--json").json
    assert (result["source_format"], result["output_format"]) == ("huggingface", "torch_dist")
    cli.ok("convert", folder, tmp_path / "hf", "--to_hf")
    assert_same_bits(tmp_path / "hf", tiny("qwen2"))
    if shards > 1:
        (folder / "pytorch_model-00003-of-00003.bin").unlink()
        cli.refuses("convert", folder, tmp_path / "other", saying="pytorch_model-00003-of-00003.bin is missing")


def test_two_sets_of_bin_files_are_refused(cli, bin_folder):
    folder = bin_folder(2)
    shutil.copy(folder / "pytorch_model-00001-of-00002.bin", folder / "pytorch_model.bin")
    cli.refuses("inspect", folder, saying="two sets of weights")


@pytest.mark.parametrize("shards, safetensors", [(1, False), (2, False), (2, True)])
def test_bin_files_are_fetched_only_where_there_are_no_others(
    cli, bin_folder, tiny, tmp_path, monkeypatch, shards, safetensors
):
    repository, cache = bin_folder(shards, index=shards > 1), tmp_path / "models--someone--model/snapshots/abc"
    cache.mkdir(parents=True)
    if safetensors:
        shutil.copy(tiny("qwen2") / "model.safetensors", repository)

    def download(_, allow_patterns, **options):
        for file in repository.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    cli.ok("verify", "someone/model", tiny("qwen2"))
    assert len(list(cache.glob("*.bin"))) == (0 if safetensors else shards)


def test_a_classifier_that_was_trained_from_a_language_model(convert, tiny, tmp_path):
    body = {name: value for name, value in read_tensors(tiny("llama")).items() if name != "lm_head.weight"}
    head = {"score.weight": torch.rand(3, 32).bfloat16()}
    convert(prefixed("llm.", body | head), "--num_labels", 3)
    assert_same_bits(tmp_path / "hf", body | head)
    load_model(tmp_path / "hf", AutoModelForSequenceClassification)


@pytest.mark.parametrize("suffix", [".pt", ".bin", ".ckpt"])
def test_every_suffix_of_a_torch_file(cli, tiny, tmp_path, suffix):
    torch.save({"state_dict": prefixed("model.", read_tensors(tiny("llama")))}, tmp_path / f"last{suffix}")
    cli.ok("verify", tmp_path / f"last{suffix}", tiny("llama"))


def test_frozen_weights_from_an_fp8_model_are_dequantised(cli, tiny, tmp_path):
    cli.ok("convert", tiny("llama"), tmp_path / "fp8", "--to_hf", "--quant_method", "fp8")
    original = read_tensors(tiny("llama"))
    torch.save({name: tensor for name, tensor in original.items() if "mlp" not in name}, tmp_path / "state.pth")
    cli.ok("convert", tmp_path / "state.pth", tmp_path / "hf", "--model", tmp_path / "fp8")
    for name, tensor in read_tensors(tmp_path / "hf").items():
        assert_close(tensor.float(), original[name].float(), 0.07 if "mlp" in name else 0)


def test_layers_for_multi_token_prediction_that_transformers_dropped_are_not_frozen_ones(convert, tiny, tmp_path):
    trained = {n: tensor for n, tensor in read_tensors(tiny("glm4_moe-mtp")).items() if ".layers.4." not in n}
    assert "It is taken as 0" in convert(trained, model="glm4_moe-mtp")["warnings"][0]
    assert_same_bits(tmp_path / "hf", trained)


def test_tensors_outside_the_model_are_compared_and_carried_on(cli, convert, tiny, tmp_path):
    tensors, outside = prefixed("llm.", read_tensors(tiny("llama"))), {"projector.weight": torch.rand(3, 2)}
    convert(tensors | outside)
    cli.ok("convert", tmp_path / "hf", tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back/outside_model", outside)
    cli.ok("verify", tmp_path / "state.pth", tmp_path / "mcore")
    torch.save(tensors | {"projector.weight": torch.rand(3, 2)}, tmp_path / "other.pth")
    outcome = cli("verify", tmp_path / "other.pth", tmp_path / "back", "--json")
    assert (outcome.code, list(outcome.json["differences"])) == (1, ["projector.weight"])
    skipping = cli.ok("verify", tmp_path / "other.pth", tmp_path / "back", "--skip", "projector.*")
    assert "Left out (matched by --skip): projector.weight" in skipping.out


def test_the_check_runs_a_model_of_bin_files(cli, own, tmp_path):
    folder = own("llama")
    torch.save({name: tensor.clone() for name, tensor in read_tensors(folder).items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "The logits agree" in cli.ok("convert", folder, tmp_path / "mcore", "--test_convert_precision").out


def test_the_config_states_the_dtype_of_the_trained_weights(cli, own, tmp_path):
    folder = own("llama", dtype=torch.float16)
    torch.save({name: tensor.bfloat16() for name, tensor in read_tensors(folder).items()}, folder / "state.pth")
    cli.ok("convert", folder / "state.pth", tmp_path / "hf")
    assert read_json(tmp_path / "hf/config.json")["dtype"] == "bfloat16"

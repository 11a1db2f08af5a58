"""Checkpoints that real DeepSpeed wrote on two ranks, and `HFCheckpointHook` in a real mmengine runner."""

import shutil
from ctypes.util import find_library
from importlib.util import find_spec

import peft
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mcore_bridge.checkpoints.checkpoint import OpenOptions
from mcore_bridge.checkpoints.sources import open_checkpoint
from tests.support.cases import Case, by_name, out
from tests.support.models import assert_close, assert_same_bits, load_model, logits_of, read_json, read_tensors, tokens

pytestmark = pytest.mark.skipif(
    not (find_spec("deepspeed") and find_spec("mmengine") and find_library("GL")),
    reason="needs the mmengine extra, and the system's libGL for the OpenCV that mmengine imports",
)

FROZEN = ["model.norm.weight", "layers.1.self_attn.k_proj.weight"]
LORA = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
GATHER = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
WHOLE = {"frozen": FROZEN, "projector": True}

# name: the model's variant, what is done to it, and the rest of the run
TRAINED = {
    "stage0": ("qwen2", WHOLE, {"zero": {"stage": 0}}),
    "stage1": ("qwen2", WHOLE, {"zero": {"stage": 1}, "universal": True}),
    "stage1-fp32-gradients": (
        "qwen2",
        WHOLE,
        {"zero": {"stage": 1}, "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    ),
    "stage2": ("qwen2", WHOLE, {"zero": {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}}),
    "stage3": ("qwen2", WHOLE, {"zero": {"stage": 3, "sub_group_size": 3000}, "universal": True}),
    "stage2-excluded": ("qwen2", WHOLE, {"zero": {"stage": 2}, "exclude_frozen": True}),
    "stage3-excluded-embedding": (
        "qwen2",
        {"frozen": ["embed_tokens.weight"], "projector": True},
        {"zero": {"stage": 3}, "exclude_frozen": True},
    ),
}
OTHERS = {
    "mixtral": ("mixtral", {}, {"zero": {"stage": 3}}),
    "lora": ("llama", {"lora": LORA}, {"zero": {"stage": 2}}),
}
HOOKED = {
    "hook2": ("qwen2", WHOLE, {"zero": {"stage": 2}}),
    "hook3": ("qwen2", WHOLE, {"zero": GATHER, "hook": lambda stage: {"out_dir": out(stage) / "saves/elsewhere"}}),
    "hook3-one-file": ("llama", WHOLE, {"zero": GATHER, "save_optimizer": False}),
    "hook-shard": ("mixtral", {"shard": 3}, {"zero": {"stage": 2}}),
    "hook-lora": ("llama", {"lora": LORA}, {"zero": GATHER}),
}
PLAIN = {"optim_wrapper": {"optimizer": {"type": "AdamW"}}, "launcher": "none"}
REFUSED = {
    "no-gather": ("llama", {}, {"zero": {"stage": 3}, "saying": "stage3_gather_16bit_weights_on_model_save"}),
    "other-strategy": (
        "llama",
        {},
        {"strategy": {"type": "SingleDeviceStrategy"}, "saying": "not a SingleDeviceStrategy", **PLAIN},
    ),
    "other-runner": ("llama", {}, {"plain_runner": True, "saying": "needs a FlexibleRunner", **PLAIN}),
}


def deepspeed_case(name, function, variant, changes, settings):
    def wrapper(stage):
        out(stage).mkdir()
        model = shutil.copytree(stage.tiny(variant, num_hidden_layers=2), stage.folder / "model")
        words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)
        return {"model": model, **changes}

    return Case(name, f"deepspeed_runs.{function}", 2, folder=out, wrapper=wrapper, **settings)


CASES = {
    name: deepspeed_case(name, function, *run)
    for function, table in (("train", TRAINED | OTHERS), ("run_hook", HOOKED), ("refuse_hook", REFUSED))
    for name, run in table.items()
}
needs, on = by_name(CASES)


@pytest.fixture
def runs(launched):
    """`runs(name)` is the run's folder, and the model that it started from."""
    return lambda name: (folder := launched(CASES[name]), folder.with_name("model"))


def truth(folder, kind, prefix="llm."):
    tensors = load_file(folder / f"{kind}.truth")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("name", [on(name) for name in TRAINED])
def test_every_stage_gives_the_engines_weights(cli, runs, tmp_path, name):
    folder, model = runs(name)
    result = cli.ok("convert", folder / "saves", tmp_path / "live", "--model", model, "--json").json
    assert result["source_format"] == "zero"
    assert_same_bits(tmp_path / "live", truth(folder, "live"))
    projector = {f"projector.{key}": value for key, value in truth(folder, "live", "projector.").items()}
    assert len(projector) == 3
    assert_same_bits(tmp_path / "live/outside_model", projector)
    assert any("left out" in note for note in result["notes"]) == ("excluded" in name)
    load_model(tmp_path / "live")

    flags = ("--model", model, "--torch_dtype", "float32", "--json")
    result = cli.ok("convert", folder / "saves", tmp_path / "master", *flags).json
    assert_same_bits(tmp_path / "master", truth(folder, "master"))
    assert bool(result["warnings"]) == (name == "stage0")
    query = read_tensors(tmp_path / "master")["model.layers.0.self_attn.q_proj.weight"]
    assert torch.equal(query, query.bfloat16().float()) == (name == "stage0")


@pytest.mark.parametrize("name", [on("stage1"), on("stage3")])
def test_what_ds_to_universal_made(cli, runs, tmp_path, name):
    folder, model = runs(name)
    for kind, flags in (("live", ()), ("master", ("--torch_dtype", "float32"))):
        result = cli.ok("convert", folder / "universal", tmp_path / kind, "--model", model, *flags, "--json")
        assert not result.json["warnings"]
        assert_same_bits(tmp_path / kind, truth(folder, kind))
    cli.ok("verify", folder / "universal", folder / "saves", "--model", model, "--optimizer_state")
    save = shutil.copytree(folder / "universal/step2", tmp_path / "save")
    (gone := next(save.glob("zero/*q_proj.weight/fp32.pt"))).unlink()
    cli.refuses("convert", save, "--model", model, "--torch_dtype", "float32", saying=[gone])


@pytest.mark.parametrize("name", [on("stage2-excluded"), on("stage3-excluded-embedding")])
def test_frozen_weights_that_were_left_out_need_a_model_with_weights(cli, runs, tmp_path, name):
    folder, model = runs(name)
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    cli.refuses("convert", folder / "saves", tmp_path / "hf", "--model", bare, saying=["lacks model.", "frozen"])


@pytest.mark.parametrize(
    "name, file",
    [
        on("stage1", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        on("stage2", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        on("stage3", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        on("stage3", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ],
)
def test_a_rank_of_another_step_or_none_is_named(cli, runs, tmp_path, name, file):
    folder, model = runs(name)
    save = shutil.copytree(folder / "saves/global_step2", tmp_path / "save")
    command = ("convert", save, tmp_path / "hf", "--model", model, "--torch_dtype", "float32")
    shutil.copy(folder / "saves/global_step1" / file, save)
    cli.refuses(*command, saying=f"{save / file} was saved at step 1")
    (save / file).unlink()
    cli.refuses(*command, saying=f"{save / file} is missing")
    assert not (tmp_path / "hf").exists()


@needs("mixtral")
def test_experts_as_transformers_holds_them(cli, runs, tmp_path):
    folder, model = runs("mixtral")
    cli.ok("convert", folder / "saves", tmp_path / "hf", "--model", model, "--torch_dtype", "float32")
    assert_same_bits(load_model(tmp_path / "hf").state_dict(), truth(folder, "master"))


def as_peft_saves(folder, model, tmp_path):
    tuned = peft.get_peft_model(load_model(model).bfloat16(), peft.LoraConfig(**LORA), autocast_adapter_dtype=False)
    tuned.load_state_dict(truth(folder, "live"))
    tuned.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    return tuned, read_tensors(tmp_path / "peft")


def as_tensors(store):
    return {name: torch.from_numpy(store.read(name)).view(torch.bfloat16) for name in store.tensors}


@needs("lora")
def test_lora_is_taken_apart_as_peft_does(runs, tmp_path):
    folder, model = runs("lora")
    opened = open_checkpoint(str(folder / "saves"), OpenOptions(str(model), adapter_config=str(folder / "peft")))
    assert_same_bits(as_tensors(opened.weights), model)
    assert_same_bits(as_tensors(opened.adapter.tensors), as_peft_saves(folder, model, tmp_path)[1])
    assert opened.adapter.config["lora_alpha"] == 5


@needs("lora")
def test_lora_merges_into_the_model_that_was_trained(cli, runs, tmp_path):
    folder, model = runs("lora")
    flags = ("--model", model, "--adapter_config", folder / "peft", "--torch_dtype", "float32")
    cli.ok("convert", folder / "saves", tmp_path / "hf", *flags)
    tuned = peft.get_peft_model(load_model(model), peft.LoraConfig(**LORA))
    tuned.load_state_dict(truth(folder, "master"))
    assert_close(logits_of(tmp_path / "hf"), tuned(tokens()).logits)


@pytest.mark.parametrize(
    "name, output", [on("hook2", "hf_model"), on("hook3", "elsewhere"), on("hook3-one-file", "hf_model")]
)
def test_hook_saves_a_complete_model_and_the_checkpoint_agrees(cli, runs, tmp_path, name, output):
    folder, model = runs(name)
    saved = folder / "saves" / output
    assert_same_bits(saved, truth(folder, "live"))
    load_model(saved)
    assert AutoTokenizer.from_pretrained(saved).get_vocab() == AutoTokenizer.from_pretrained(model).get_vocab()
    assert cli("verify", saved, model).code == 1  # The training changed it.
    result = cli.ok("convert", folder / "saves", tmp_path / "hf", "--model", model, "--json").json
    assert result["source"].endswith("iter_2.pth")
    assert result["source_format"] == ("state_dict" if "one-file" in name else "zero")
    assert_same_bits(tmp_path / "hf", saved)


@needs("hook-shard")
def test_hook_restores_sharded_experts(runs):
    folder, model = runs("hook-shard")
    trained = {name: value for name, value in truth(folder, "live").items() if ".experts." not in name}
    assert_same_bits(folder / "saves/hf_model", read_tensors(model) | trained)  # The experts were frozen.
    assert "moe_implementation" not in read_json(folder / "saves/hf_model/config.json")
    load_model(folder / "saves/hf_model")


@needs("hook-lora")
def test_hook_saves_a_peft_model_as_its_adapter(runs, tmp_path):
    folder, model = runs("hook-lora")
    assert_same_bits(folder / "saves/hf_model", as_peft_saves(folder, model, tmp_path)[1])


@pytest.mark.parametrize("name", [on(name) for name in REFUSED])
def test_hook_refuses_before_the_first_step(runs, name):
    folder, _ = runs(name)
    assert not list(folder.glob("saves/iter_*"))

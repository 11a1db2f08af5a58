"""What torch's real FSDP saved, in the folders of each trainer."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForTokenClassification

from mcore_bridge.training import load_optimizer_state
from tests.support.adapters import peft_logits
from tests.support.cases import Case, Tiny, by_name, out
from tests.support.models import assert_close, assert_same_bits, load_model, logits_of, read_json
from tests.support.runs import save_config

ACTOR, LORA = "verl/global_step_1/actor", {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]}
MESHES = {
    "tied": ("qwen2", {"fsdp": 2}),
    "experts": ("qwen3_moe", {"fsdp": 2}),
    "hybrid": ("qwen3", {"ddp": 2, "fsdp": 2}),
    "with-tp": ("llama", {"fsdp": 2, "tp": 2}),
}
CASES = {
    name: Case(name, "fsdp.saves_in_every_way", 2 * len(sizes), source=Tiny(variant), out=out, mesh_sizes=sizes)
    for name, (variant, sizes) in MESHES.items()
}
CASES["lora"] = Case("lora", "fsdp.saves_an_adapter", 2, source=Tiny("llama"), out=out, lora=LORA)
CASES["sharded"] = Case("sharded", "fsdp.saves_sharded_tensors", 2, source=Tiny("llama"), out=out)
RUNS = ["nested", "own-names", "flat", "slime", "trainer", "verl"]
needs, on = by_name(CASES)


@pytest.mark.parametrize("name", [on(name) for name in MESHES])
@pytest.mark.parametrize("run", RUNS)
def test_the_weights_are_those_that_it_trained(cli, launched, tiny, tmp_path, name, run):
    saved, base = launched(CASES[name]), [] if run == "verl" else ["--model", tiny(MESHES[name][0])]
    result = cli.ok("convert", saved / run, tmp_path / "hf", *base, "--json").json
    assert (result["source_format"], result["warnings"]) == ("fsdp", [])
    assert not (tmp_path / "hf/outside_model").exists()
    assert_same_bits(load_model(tmp_path / "hf").state_dict(), load_file(saved / "truth.safetensors"))
    assert read_json(tmp_path / "hf/config.json")["dtype"] == "float32"


@pytest.mark.parametrize("name", [on(name) for name in MESHES])
@pytest.mark.parametrize("run", RUNS)
def test_the_moments_are_those_of_its_optimizer(cli, launched, tiny, tmp_path, name, run):
    saved, hf = launched(CASES[name]), tmp_path / "hf"
    cli.ok("convert", saved / run, hf, "--model", tiny(MESHES[name][0]), "--optimizer_state")
    optimizer = torch.optim.AdamW((model := load_model(hf)).parameters())
    assert load_optimizer_state(optimizer, model, hf) == 1
    states = ((name, optimizer.state[parameter]) for name, parameter in model.named_parameters())
    moments = {f"{name}/{kind}": own[kind] for name, own in states for kind in ("exp_avg", "exp_avg_sq")}
    assert_same_bits(moments, load_file(saved / "moments.safetensors"))


@needs("experts")
def test_to_megatron_and_the_other_commands(cli, launched, tmp_path):
    run = launched(CASES["experts"]) / "verl"
    cli.ok("convert", run, tmp_path / "mcore", "--to_mcore", "--test_convert_precision")
    cli.ok("verify", run, tmp_path / "mcore")
    assert cli.ok("inspect", run, "--json").json["format"] == "fsdp"


@needs("lora")
@pytest.mark.parametrize("run", ["verl", "trainer"])
def test_an_adapter_is_merged_once(cli, launched, tiny, tmp_path, run):
    saved, base = launched(CASES["lora"]), tiny("llama")
    result = cli.ok("convert", saved / run, tmp_path / "hf", "--model", base, "--torch_dtype", "float32", "--json").json
    assert not result["warnings"]
    assert_close(logits_of(tmp_path / "hf"), peft_logits(base, saved / ACTOR / "lora_adapter"))


@needs("sharded")
def test_sharded_tensors(cli, launched, tiny, tmp_path):
    cli.ok("convert", launched(CASES["sharded"]) / "model_world_size_2_rank_1.pt", tmp_path / "hf")
    assert_same_bits(tmp_path / "hf", load_model(tiny("llama")).state_dict())


@needs("tied", "experts")
def test_rank_files_that_do_not_make_one_save(cli, launched, tmp_path):
    actor = shutil.copytree(launched(CASES["tied"]) / ACTOR, tmp_path / "actor")
    first, second = (actor / f"model_world_size_2_rank_{rank}.pt" for rank in range(2))
    shutil.copy(first, second)
    cli.refuses("convert", actor, saying="no chunk holds it")
    shutil.copy(launched(CASES["experts"]) / ACTOR / second.name, second)
    cli.refuses("convert", actor, saying="of different saves")
    second.rename(actor / "model_world_size_4_rank_1.pt")
    cli.refuses("convert", actor, saying="saves of 2 and of 4 ranks")
    (actor / "model_world_size_4_rank_1.pt").unlink()
    cli.refuses("convert", actor, saying=f"lacks {second.name}")


@needs("tied")
def test_an_optimizers_rank_file_of_another_step_is_refused(cli, launched, tmp_path):
    actor = shutil.copytree(launched(CASES["tied"]) / ACTOR, tmp_path / "actor")
    saved = torch.load(file := actor / "optim_world_size_2_rank_1.pt", weights_only=False)
    for state in saved["state"].values():
        state["step"] += 1
    torch.save(saved, file)
    cli.refuses("convert", actor, "--optimizer_state", saying=[f"{file} is of step", "different saves"])


@needs("tied")
def test_a_rank_of_another_step_shows_in_its_scheduler(cli, launched, tmp_path):
    actor = shutil.copytree(launched(CASES["tied"]) / ACTOR, tmp_path / "actor")
    files = [actor / f"extra_state_world_size_2_rank_{rank}.pt" for rank in range(2)]
    for file, step in zip(files, (10, 8), strict=True):
        torch.save({"lr_scheduler": {"last_epoch": step}, "rng": {"cpu": torch.get_rng_state()}}, file)
    cli.refuses("convert", actor, saying=["rank_1.pt of step 8", "different saves"])
    files[1].write_bytes(b"PK")
    cli.ok("convert", actor)


@needs("tied")
def test_beside_verls_gathered_copy_the_masters_are_the_ranks(cli, launched, tmp_path):
    actor = shutil.copytree(launched(CASES["tied"]) / ACTOR, tmp_path / "actor")
    cli.ok("convert", actor, tmp_path / "exact", "--optimizer_state")
    load_model(tmp_path / "exact").bfloat16().save_pretrained(actor / "huggingface")
    result = cli.ok("convert", actor, tmp_path / "hf", "--to_hf", "--optimizer_state", "--json").json
    assert result["source"].endswith("huggingface")
    assert_same_bits(tmp_path / "hf/optimizer_state", tmp_path / "exact/optimizer_state")


def test_verls_critic_keeps_the_config_of_a_language_model(cli, tiny, tmp_path):
    trained = tiny("llama", auto_class=AutoModelForTokenClassification, num_labels=1)
    save_config(tmp_path / "critic/huggingface", tiny("llama"))
    expected = load_model(trained, AutoModelForTokenClassification)
    torch.save(expected.state_dict(), tmp_path / "critic/model_world_size_1_rank_0.pt")
    cli.ok("convert", tmp_path / "critic", tmp_path / "hf")
    assert read_json(tmp_path / "hf/config.json")["architectures"] == ["LlamaForTokenClassification"]
    assert_same_bits(load_model(tmp_path / "hf", AutoModelForTokenClassification).state_dict(), expected.state_dict())


@needs("tied")
def test_the_optimizers_folder_is_no_model(cli, launched):
    cli.refuses("convert", launched(CASES["tied"]) / "trainer/checkpoint-1/optimizer_0", saying="only training state")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_second_model_beside_it_must_be_chosen(cli, tiny, tmp_path):
    state = load_model(tiny("llama")).state_dict()
    ema = {name: tensor * 2 for name, tensor in state.items()}
    dcp.save({"model": state, "ema": ema, "step": torch.tensor(3)}, checkpoint_id=tmp_path / "run", no_dist=True)
    command = "convert", tmp_path / "run", tmp_path / "hf", "--model", tiny("llama")
    cli.refuses(*command, saying=["several language models", "--skip 'ema.*'"])
    cli.ok(*command, "--skip", "ema.*")
    assert_same_bits(tmp_path / "hf", state)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp2_moe", "accelerate_fsdp2"])
def test_the_fixtures(cli, fixtures, tmp_path, name):
    saved = fixtures / "optimizer" / name
    cli.ok("convert", saved / "checkpoint", tmp_path / "hf", "--model", saved / "hf")
    assert_same_bits(*(load_model(folder).state_dict() for folder in (tmp_path / "hf", saved / "hf")))

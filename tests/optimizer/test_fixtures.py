"""The state that other trainers saved, against what their live optimizers held."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mcore_bridge import BridgeError
from mcore_bridge.training import load_optimizer_state
from tests.support.models import assert_same_bits, edit_json, edit_tensors, read_json, read_tensors

SOUND = ["megatron_dp2", "megatron21_dp2", "megatron_tp2", "megatron_moe_ep2", "megatron_tp2_fully"]
SOUND += ["megatron_tp2_float16_optimizer", "fsdp2", "fsdp2_moe", "accelerate_fsdp2", "trainer", "trainer_moe", "zero2"]
STATE = "--optimizer_state"


@pytest.fixture
def convert(cli, fixtures):
    def run(name, output, *flags, saying=None):
        saved = fixtures / "optimizer" / name
        words = "convert", saved / "checkpoint", output, "--model", saved / "hf", STATE, *flags
        return cli.refuses(*words, saying=saying) if saying else cli.ok(*words, "--json").json

    return run


def expected_of(fixtures, name):
    """With the experts apart, as the model's files have them."""
    tensors = {}
    for key, tensor in load_file(fixtures / "optimizer" / name / "expected_optimizer.safetensors").items():
        module, found, rest = key.partition(".experts.")
        if not found or rest[0].isdigit():
            tensors[key] = tensor
            continue
        kinds, _, role = rest.partition("_proj/")
        for expert, own in enumerate(tensor):
            for kind, part in zip(parts := kinds.split("_"), own.chunk(len(parts)), strict=True):
                tensors[f"{module}.experts.{expert}.{kind}_proj.weight/{role}"] = part
    return tensors


@pytest.mark.parametrize("name", SOUND)
def test_bit_for_bit_directly_and_by_way_of_megatron(cli, convert, fixtures, tmp_path, name):
    assert not convert(name, tmp_path / "hf", "--to_hf")["warnings"]
    convert(name, tmp_path / "mcore", "--to_mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", STATE)
    for output in ("hf", "back"):
        assert_same_bits(tmp_path / output / "optimizer_state", expected_of(fixtures, name))
        record = read_json(tmp_path / output / "optimizer_state/optimizer_state.json")
        assert (record["format_version"], record["step"]) == (1, 3)
        decay = {tensor: group["settings"]["weight_decay"] for group in record["groups"] for tensor in group["tensors"]}
        assert decay == {tensor: 0.0 if "norm" in tensor else 0.1 for tensor in read_tensors(tmp_path / output)}
    cli.ok("verify", tmp_path / "hf", tmp_path / "mcore", STATE)
    assert cli.ok("inspect", fixtures / "optimizer" / name / "checkpoint", "--json").json["optimizer_state"]


def test_state_that_megatron_corrupted_is_refused_and_the_weights_convert(cli, convert, fixtures, tmp_path):
    convert(name := "megatron_dp2_fully_buckets", tmp_path / "hf", saying=["corrupt", "weights alone still convert"])
    assert not list(tmp_path.iterdir())
    saved = fixtures / "optimizer" / name
    cli.ok("convert", saved / "checkpoint", tmp_path / "hf", "--model", saved / "hf")
    assert_same_bits(tmp_path / "hf", saved / "hf")


def test_the_flags_resume(convert, tmp_path):
    flags = convert("megatron_tp2", tmp_path / "mcore", "--to_mcore")["megatron_flags"]
    assert {"--bf16", "--lr 0.01", "--adam-beta2 0.95", "--global-batch-size 4", "--no-load-rng"} <= set(flags)
    assert not {"--finetune", "--no-load-optim"} & set(flags)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_cast_starts_from_the_masters_and_spares_the_state(cli, convert, fixtures, tmp_path, dtype):
    convert("zero2", tmp_path / "hf", "--torch_dtype", dtype)
    state = read_tensors(tmp_path / "hf/optimizer_state")
    assert_same_bits(state, expected_of(fixtures, "zero2"))
    masters = {key.partition("/")[0]: t.to(getattr(torch, dtype)) for key, t in state.items() if key.endswith("master")}
    assert_same_bits(tmp_path / "hf", masters)


def test_verify_sees_another_moment_and_another_step(cli, convert, tmp_path):
    convert("fsdp2", first := tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second")
    edit_json(second / "optimizer_state/optimizer_state.json", step=4)
    (file,) = (second / "optimizer_state").glob("*.safetensors")
    file.rename(file.with_name("model.safetensors"))
    edit_tensors(file.parent, lambda tensors: tensors["model.norm.weight/exp_avg"].mul_(2))
    cli.ok("verify", first, second)
    outcome = cli("verify", first, second, STATE, "--json")
    assert outcome.code == 1
    assert outcome.json["differences"].keys() == {"model.norm.weight/exp_avg", "the optimizer's step"}


def test_weights_that_were_changed_beside_their_state_are_refused(cli, convert, tmp_path):
    convert("zero2", tmp_path / "hf")
    edit_tensors(tmp_path / "hf", lambda tensors: tensors["model.norm.weight"].add_(1))
    cli.refuses("convert", tmp_path / "hf", STATE, saying="model.norm.weight does not round")


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), "SGD or Muon"),
        (lambda parameters: torch.optim.AdamW(parameters, amsgrad=True), "AMSGrad"),
        (torch.optim.RAdam, "RAdam"),
        (lambda parameters: torch.optim.AdamW(list(parameters)[1:]), "Some were frozen"),
        (lambda parameters: torch.optim.Adam(parameters, weight_decay=0.1), "Megatron's is AdamW"),
    ],
)
def test_what_cannot_be_carried_is_named(cli, own, make, saying):
    model = AutoModelForCausalLM.from_pretrained(folder := own("llama"))
    model(torch.arange(5)[None]).logits.sum().backward()
    (optimizer := make(model.parameters())).step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    cli.refuses("convert", folder, STATE, saying=[saying, "weights alone"])


def test_a_model_without_state_is_refused(cli, tiny, mcore, tmp_path):
    for source in (tiny("llama"), mcore("llama")):
        cli.refuses("convert", source, tmp_path / "out", STATE, saying="no optimizer state")


@pytest.mark.parametrize("variant", ["qwen2", "mixtral", "gpt_oss", "sarvam_moe", "qwen3_5_text", "gemma3"])
def test_a_torch_optimizer_gets_its_own_state_back(cli, own, tmp_path, variant):
    from tests.support.models import load_model

    def made(folder):
        model = load_model(folder)
        optimizer = torch.optim.AdamW(model.named_parameters(), lr=1e-2)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    model, optimizer, scheduler = made(folder := own(variant))
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        scheduler.step()
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    result = cli.ok("convert", folder, tmp_path / "mcore", STATE, "--json").json
    assert any("will have another weight_decay" in warning for warning in result["warnings"])
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", STATE)
    other, second, schedule = made(tmp_path / "back")
    assert load_optimizer_state(second, other, tmp_path / "back", scheduler=schedule) == 2
    torch.testing.assert_close(second.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert second.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    with pytest.raises(BridgeError, match="Adam"):
        load_optimizer_state(torch.optim.SGD(other.parameters()), other, tmp_path / "back")

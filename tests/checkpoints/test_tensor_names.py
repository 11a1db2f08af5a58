"""Names that wrappers lengthened or AutoModel shortened, repeated tensors, and what may come from the base."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support.models import (
    FAMILY_VARIANTS,
    assert_same_bits,
    edit_tensors,
    in_float32,
    load_model,
    read_tensors,
    save_tiny,
)
from tests.support.zero import write_zero

UNLIKE = ("llama", "mixtral", "gpt2", "qwen2_5_vl", "idefics3")  # in how their tensors are named
WRAPPED = {
    "ddp": lambda name: f"module.{name}",
    "lightning": lambda name: f"_forward_module.model.{name}",
    "fsdp": lambda name: re.sub(r"(\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", name),
    "compiled": lambda name: "module._orig_mod." + name.replace(".", ".module.", 1),
}


def renamed(tensors, rename):
    return {rename(name): tensor for name, tensor in tensors.items()}


def store_as(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def trained(tiny):
    """Other values than those of the base, which is `tiny(variant)`."""
    return lambda variant: {name: tensor + 1 for name, tensor in read_tensors(tiny(variant)).items()}


@pytest.fixture
def convert(cli, tiny, tmp_path):
    def run(tensors, *flags, model="llama", saying=None):
        torch.save(tensors, tmp_path / "state.pt")
        words = ("convert", tmp_path / "state.pt", tmp_path / "out", "--model", tiny(model), "--json", *flags)
        return cli.refuses(*words, saying=saying) if saying else cli.ok(*words).json

    return run


@pytest.mark.parametrize(
    "variant",
    [
        name if name in UNLIKE else pytest.param(name, marks=pytest.mark.slow)
        for name in FAMILY_VARIANTS
        if name not in ("internlm2", "nemotron_nas")  # transformers has no code for these.
    ],
)
def test_the_backbone_of_each_family(cli, tiny, tmp_path, variant):
    """As transformers saves it. An untied one has no head."""
    load_model(tiny(variant)).base_model.save_pretrained(saved := tmp_path / "backbone")
    expected, words = read_tensors(tiny(variant)), ("convert", saved, tmp_path / "out", "--to_hf")
    for head in [name for name in expected if name.endswith("head.weight") and name not in read_tensors(saved)]:
        cli.refuses(*words, saying="backbone without a head")
        edit_tensors(saved, lambda tensors, head=head: tensors.update({"lm_head.weight": expected[head].float()}))
    cli.ok(*words)
    assert_same_bits(tmp_path / "out", in_float32(expected))


@pytest.mark.parametrize("variant", ["gpt2", "qwen2_5_vl"])
@pytest.mark.parametrize("container", ["safetensors", "bin", "zero"])
def test_wrappers_at_any_depth(cli, own, trained, tmp_path, variant, container):
    folder, tensors = own(variant), trained(variant)
    (folder / "model.safetensors").unlink()
    for kind, wrap in WRAPPED.items():
        stored, source = renamed(tensors, wrap), folder
        if container == "zero":
            source = write_zero(folder / kind, 2, 2, [{name: tensor.float() for name, tensor in stored.items()}])
        elif container == "bin":
            torch.save(stored, folder / "pytorch_model.bin")
        else:
            store_as(folder, stored)
        cli.ok("convert", source, tmp_path / kind, "--to_hf", "--model", folder)
        assert_same_bits(tmp_path / kind, tensors)


@pytest.mark.parametrize("rename", [WRAPPED["fsdp"], lambda name: name.removeprefix("model.")])
def test_the_logits_check_takes_such_names(cli, tmp_path, rename):
    folder = save_tiny(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    cli.ok("convert", folder, tmp_path / "plain", "--to_hf")
    store_as(folder, renamed(read_tensors(folder), rename))
    assert "The logits agree" in cli.ok("verify", folder, tmp_path / "plain", "--logits").out


def test_two_copies_under_different_wrappers_are_not_chosen_between(convert, trained):
    tensors = trained("llama")
    convert(tensors | renamed(tensors, WRAPPED["ddp"]), saying="twice")


def test_a_backbone_under_a_name_of_its_own(convert, trained, tmp_path):
    tensors = renamed(trained("llama"), lambda name: "net." + name.replace("model.", "backbone."))
    assert "`net.backbone.`" in convert(tensors)["warnings"][0]
    assert_same_bits(tmp_path / "out", trained("llama"))
    del tensors["net.lm_head.weight"]
    convert(tensors, "--exist_ok", saying="backbone without a head")


def test_a_trained_tower_stays_and_a_skipped_one_is_not_the_bases(convert, tiny, trained, tmp_path):
    tower = {name: tensor for name, tensor in trained("qwen2_5_vl").items() if name.startswith("visual.")}
    assert not convert(tower, model="qwen2_5_vl")["warnings"]
    assert_same_bits(tmp_path / "out", read_tensors(tiny("qwen2_5_vl")) | tower)
    for pattern in ("visual.*", "module.visual.merger.*"):
        tensors = renamed(trained("qwen2_5_vl"), WRAPPED["ddp"])
        convert(tensors, "--exist_ok", "--skip", pattern, model="qwen2_5_vl", saying="--skip removes visual.")


@pytest.mark.parametrize("variant", ["mixtral", "granitemoe", "qwen3_vl_moe"])
def test_one_of_the_experts_matrices_may_be_frozen(convert, tiny, tmp_path, variant):
    model = load_model(tiny(variant)).bfloat16()
    changed = {name: tensor.add_(1) for name, tensor in model.state_dict().items() if "experts.down_proj" in name}
    convert(changed, model=variant)
    actual = load_model(tmp_path / "out").bfloat16().state_dict()
    assert changed and all(torch.equal(actual[name], tensor) for name, tensor in model.state_dict().items())


def test_layers_under_another_name_are_not_taken_for_frozen(convert, trained):
    tensors = renamed(trained("llama"), lambda name: name.replace("model.layers.", "blocks."))
    convert(tensors, saying=["blocks.0.", "not frozen"])


@pytest.mark.parametrize(("old", "new"), [("lm_head.", "head."), (r"model\.layers\.(\d+)\.mlp\.", r"ffn\1_")])
def test_tensors_that_look_like_the_missing_ones_are_warned_of(convert, trained, old, new):
    (warning,) = convert(renamed(trained("llama"), lambda name: re.sub(old, new, name)))["warnings"]
    assert new[:3] in warning and "lost that training" in warning


def test_a_projector_beside_a_frozen_model_is_no_such_doubt(convert, trained):
    projector = {"projector.0.weight": torch.rand(32, 56), "projector.norm.weight": torch.rand(32)}
    assert not convert(projector | {"llm.lm_head.weight": trained("llama")["lm_head.weight"]})["warnings"]


@pytest.mark.parametrize("name", ["q_proj.weight_scale", "q_proj.lora_A.weight", "q_proj.bias", "q_norm.weight"])
def test_skipping_a_part_of_the_model_is_never_advised(cli, own, name):
    folder = own("llama")
    edit_tensors(folder, lambda tensors: tensors.update({f"model.layers.0.self_attn.{name}": torch.ones(2)}))
    assert "--skip PATTERN" not in cli.refuses("convert", folder, saying=name).err


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_that_repeat_tensors_or_hold_unlisted_ones(cli, own, tmp_path, suffix):
    folder = own("llama")
    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    (folder / "model.safetensors").unlink()
    stem, save = ("model", save_file) if suffix == "safetensors" else ("pytorch_model", torch.save)
    files, head = [f"{stem}-{n}-of-2.{suffix}" for n in (1, 2)], "lm_head.weight"
    weight_map = dict.fromkeys(tensors, files[0]) | {head: files[1]}
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    save(tensors, folder / files[0])
    save({head: tensors[head], "model.extra.weight": torch.ones(2)}, folder / files[1])
    words = ("convert", folder, tmp_path / "out", "--to_hf", "--exist_ok")
    cli.refuses(*words, saying=["model.extra.weight", "does not list"])
    assert f"Several shards hold {head}" in cli.ok(*words, "--skip", "model.extra.*").out
    assert_same_bits(tmp_path / "out", tensors)
    save({head: tensors[head] + 1}, folder / files[1])
    cli.refuses(*words, saying=f"different values of {head}")

"""Checkpoints that megatron-core wrote, and the layers for multi-token prediction."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests.support import torch_dist
from tests.support.models import assert_same_bits, edit_tensors, logits_of, read_json, read_tensors

FIXTURES = ["deepseek_v3_tp2_ep2", "deepseek_v3_tekeys_ep2"]
WITH_MTP = "glm4_moe-mtp"


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_converts_exactly_with_its_config_and_without(cli, fixtures, tmp_path, name):
    theirs, expected = fixtures / name / "mcore", fixtures / name / "hf"
    assert not cli.ok("convert", theirs, tmp_path / "with", "--model", expected, "--json").json["warnings"]
    cli.ok("convert", theirs, tmp_path / "without")
    for folder in ("with", "without"):
        assert_same_bits(tmp_path / folder, expected)
    assert torch.equal(logits_of(tmp_path / "without"), logits_of(expected))


@pytest.mark.parametrize(("name", "spec"), zip(FIXTURES, ["local", "transformer_engine"], strict=True))
def test_we_write_the_tensors_that_megatron_wrote(cli, fixtures, tmp_path, name, spec):
    cli.ok("convert", fixtures / name / "hf", tmp_path / "ours", "--transformer_impl", spec)
    theirs = torch_dist.read_tensors(fixtures / name / "mcore")
    for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
        theirs[key] = theirs[key][:203]
    assert_same_bits(torch_dist.read_tensors(tmp_path / "ours"), theirs)


def test_a_trained_mtp_layer_and_embedding_reach_the_export(cli, mcore, tiny, tmp_path):
    root = mcore(WITH_MTP)

    def train(tensors):
        tensors["mtp.layers.0.eh_proj.weight"] += 1
        tensors["embedding.word_embeddings.weight"] += 1

    torch_dist.edit_tensors(root, train)
    cli.ok("convert", root, tmp_path / "back", "--model", tiny(WITH_MTP))
    expected = read_tensors(tiny(WITH_MTP))
    for name in ("model.layers.4.eh_proj", "model.layers.4.embed_tokens", "model.embed_tokens"):
        expected[f"{name}.weight"] = expected[f"{name}.weight"] + 1
    assert_same_bits(tmp_path / "back", expected)


def test_a_model_trained_without_mtp_loses_nothing_else(cli, mcore, tiny, tmp_path):
    root, back = mcore(WITH_MTP), tmp_path / "back"
    torch_dist.edit_tensors(root, lambda tensors: [tensors.pop(key) for key in [*tensors] if key.startswith("mtp.")])
    assert "holds 0 layer(s)" in cli.ok("convert", root, back, "--max_shard_size", "40kB").out
    assert_same_bits(back, {name: t for name, t in read_tensors(tiny(WITH_MTP)).items() if ".layers.4." not in name})
    assert read_json(back / "config.json")["num_nextn_predict_layers"] == 0
    index = read_json(back / "model.safetensors.index.json")["weight_map"]
    assert index == {
        name: file.name for file in back.glob("*.safetensors") for name in safe_open(file, "pt").offset_keys()
    }


def test_a_copy_that_is_no_copy_is_refused(cli, own):
    folder, name = own(WITH_MTP), "model.layers.4.shared_head.head.weight"
    edit_tensors(folder, lambda tensors: tensors[name][7].zero_())
    cli.refuses("convert", folder, saying=[f"{name} differs from lm_head.weight", "--skip"])


def test_half_an_mtp_layer_is_refused(cli, own):
    folder = own(WITH_MTP)
    tensors = {name: t.clone() for name, t in read_tensors(folder).items() if ".hnorm." not in name}
    save_file(tensors, folder / "model.safetensors")
    cli.refuses("convert", folder, saying="model.layers.4.hnorm.weight")

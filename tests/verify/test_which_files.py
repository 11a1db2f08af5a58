"""A check opens the files that were meant, and comparing nothing is no pass."""

import shutil

import pytest
from safetensors.torch import save_file

from mcore_bridge import ExportArguments, export
from mcore_bridge.conversion import check
from tests.support.models import edit_json, edit_tensors


def halve(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"].mul_(0.5)


@pytest.mark.oracle
@pytest.mark.parametrize("leftover", ["a Megatron run", "model.safetensors"])
def test_the_check_runs_what_was_written(cli, own, tiny, mcore, tmp_path, monkeypatch, leftover):
    other, run, output, check_output = own("llama"), mcore("llama"), tmp_path / "out", check.check_output
    edit_tensors(other, halve)

    def after_others_wrote_there(*args):
        if leftover == "a Megatron run":
            shutil.copytree(run / "iter_0000001", output / "iter_0000001")
        else:
            shutil.copy(tiny("llama") / leftover, output)
        (output / "adapter_config.json").write_text("{}")
        return check_output(*args)

    monkeypatch.setattr(check, "check_output", after_others_wrote_there)
    outcome = cli.ok("convert", other, output, "--to_hf", "--max_shard_size", "40KB", "--test_convert_precision")
    assert f"{output}/adapter_config.json, which was not written" in outcome.out


@pytest.mark.parametrize(("shard", "entry"), [("5GB", "model.safetensors"), ("40KB", "model.safetensors.index.json")])
def test_a_folder_with_two_models(cli, own, tiny, mcore, tmp_path, shard, entry):
    other, both = own("llama"), mcore("llama")
    edit_tensors(other, halve)
    export(ExportArguments(model=other, to_hf=True, output_dir=tmp_path / "hf", max_shard_size=shard))
    for file in (tmp_path / "hf").glob("model*"):
        shutil.copy(file, both)
    named = [str(both / "iter_0000001"), str(both / entry)]
    cli.refuses("verify", tiny("llama"), both, saying=named)
    cli.ok("verify", tiny("llama"), named[0])
    cli.ok("verify", other, named[1])
    for words in (["inspect", both], ["convert", both, tmp_path / "back"]):
        warning = cli.ok(*words, "--json").json["warnings"][0]
        assert all(path in warning for path in named)
    cli.ok("verify", tiny("llama"), tmp_path / "back")


@pytest.mark.parametrize(
    ("direction", "added"),
    [
        ("--to_hf", "adapter_config.json"),
        ("--to_hf", "model.safetensors"),
        ("--to_hf", "latest_checkpointed_iteration.txt"),
        ("--to_mcore", "model.safetensors"),
        ("--to_mcore", "latest_train_state.pt"),
        ("--to_mcore", "iter_0000001/config.json"),
    ],
)
def test_an_added_file_that_changes_what_loads(cli, tiny, tmp_path, direction, added):
    output = tmp_path / "out"
    cli.ok("convert", tiny("llama"), output, direction, "--max_shard_size", "40KB")
    (output / "README.md").touch()
    (output / "chat_template.jinja").touch()
    (warning,) = cli.ok("verify", output, "--json").json["warnings"]
    assert "chat_template.jinja was added" in warning
    (output / added).touch()
    outcome = cli("verify", output, "--json")
    assert outcome.code == 1 and list(outcome.json["differences"]) == [added]


def test_the_manifest_does_not_vouch_for_another_iteration(cli, mcore):
    root = mcore("llama")
    later = shutil.copytree(root / "iter_0000001", root / "iter_0000002")
    cli.ok("verify", root / "iter_0000001")
    cli.refuses("verify", later, saying="lists no file of")


def test_comparing_nothing_is_no_pass(cli, tiny, mcore, tmp_path):
    cli.refuses("verify", tiny("llama"), tiny("qwen3"), "--skip", "*", saying=["nothing to compare", "--skip"])
    save_file({}, empty := tmp_path / "empty.safetensors")
    cli.refuses("verify", empty, empty, saying="nothing to compare")
    root = mcore("llama")
    edit_json(root / "mcore_bridge_manifest.json", files={})
    cli.refuses("verify", root, saying="lists no files")


@pytest.mark.parametrize(
    ("variant", "patterns", "left_out"),
    [
        ("llama", ["lm_head.weight"], "lm_head.weight"),
        ("llama", ["lm_head.weight", "output_layer.weight"], "lm_head.weight"),
        ("llama", ["model.layers.*"], "model.layers."),
        ("qwen2_5_vl", ["*visual.*"], "visual."),
    ],
)
def test_skip_takes_hugging_face_names_on_a_megatron_side(cli, tiny, mcore, variant, patterns, left_out):
    sides = tiny(variant), mcore(variant)
    result = cli.ok("verify", *sides, "--json", "--skip", *patterns).json
    (skipped,) = result["skipped"].values()
    assert all(left_out in name for name in skipped) and len(set(skipped)) == len(skipped)
    assert result["compared"] == cli.ok("verify", *sides, "--json").json["compared"] - len(skipped)
    assert "matches no tensor" in cli.ok("verify", *sides, "--skip", "typo").out
    cli.refuses("verify", *sides, "--skip", "*", saying="nothing to compare")


def test_an_image_token_beyond_the_vocabulary_is_named(cli, own):
    folder = own("qwen2_5_vl")
    edit_json(folder / "config.json", image_token_id=151655)
    cli.refuses("verify", folder, folder, "--logits", saying="image_token_id is 151655")

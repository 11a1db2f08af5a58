"""Nothing is replaced that the user did not mean."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mcore_bridge import Bridge, BridgeError, ExportArguments, export
from mcore_bridge.transfer.file_writer import FileWriter
from mcore_bridge.transfer.staging import Staging
from tests.support import torch_dist
from tests.support.adapters import save_adapter
from tests.support.faults import contents, interrupted, once_after
from tests.support.models import assert_same_bits, read_tensors
from tests.support.runs import put

TRACKER, MANIFEST = "latest_checkpointed_iteration.txt", "mcore_bridge_manifest.json"


RUNS = {
    "later iteration": {"iter_0000020/__0_0.distcp": "x"},
    "tracker": {TRACKER: "20"},
    "Megatron-Bridge": {"latest_train_state.pt": "x"},
    "legacy": {"iter_0000001/mp_rank_00/model_optim_rng.pt": "x"},
    "Trainer's save": {"optimizer.pt": "x"},
    "Trainer's run": {"checkpoint-500/optimizer.pt": "x"},
    "Trainer's save of the model alone": {"trainer_state.json": "{}"},
    "Trainer's run of such saves": {"checkpoint-500/model.safetensors": "x"},
    "ZeRO": {"latest": "global_step2", "global_step2/mp_rank_00_model_states.pt": "x"},
    "MindSpore": {"rank_0/llama-1_1.ckpt": "x"},
    "an iteration itself": {"__0_0.distcp": "x"},
}


@pytest.mark.parametrize("run", RUNS)
def test_a_training_run_is_never_written_into(cli, mcore, tiny, run):
    folder = put(mcore("llama"), RUNS[run])
    before = contents(folder)
    for flags in ([], ["--exist_ok"], ["--exist_ok", "--to_hf"], ["--exist_ok", "--dry_run"]):
        outcome = cli.refuses("convert", tiny("qwen3"), folder, *flags, saying=["training run", "a new output"])
        assert "pass --exist_ok" not in outcome.err
    assert contents(folder) == before


def test_a_run_that_has_saved_only_its_first_step(cli, mcore, tiny):
    folder = mcore("llama")
    torch_dist.edit_tensors(folder, lambda tensors: tensors.update({"optimizer.state.exp_avg.w": torch.ones(2)}))
    cli.refuses("convert", tiny("qwen3"), folder, "--exist_ok", saying="optimizer state in iter_0000001")


@pytest.mark.parametrize("exist_ok", [False, True])
def test_a_folder_that_is_taken_while_the_output_is_written(cli, tiny, tmp_path, monkeypatch, exist_ok):
    theirs = RUNS["tracker"] if exist_ok else {"config.json": "mine"}
    once_after(monkeypatch, FileWriter, "finish", lambda: put(tmp_path, theirs))
    assert cli("convert", tiny("llama"), tmp_path, "--exist_ok", exist_ok).code == 2
    assert contents(tmp_path, hidden=False) == {name: text.encode() for name, text in theirs.items()}


@pytest.mark.parametrize("old", ["--to_hf", "--to_mcore", "release"])
@pytest.mark.parametrize("new", ["--to_hf", "--to_mcore"])
def test_the_one_model_is_replaced_whoever_wrote_it_and_that_is_said(cli, tiny, tmp_path, old, new):
    folder, fresh = tmp_path / "out", tmp_path / "fresh"
    cli.ok("convert", tiny("qwen3"), folder, "--to_hf", old == "--to_hf", "--max_shard_size", "60kB")
    (folder / MANIFEST).unlink()
    if old == "release":
        (folder / "iter_0000001").rename(put(folder, {TRACKER: "release"}) / "release")
    before = contents(put(folder, {"notes.txt": "mine"}))
    assert "Would replace" in cli.ok("convert", tiny("llama"), folder, new, "--exist_ok", "--dry_run").out
    assert contents(folder) == before
    result = cli.ok("convert", tiny("llama"), folder, new, "--exist_ok", "--json").json
    cli.ok("convert", tiny("llama"), fresh, new)
    assert contents(folder) == contents(fresh) | {"notes.txt": b"mine"}
    assert result["replaced"] == sorted(before.keys() - {"notes.txt"}) and not result["warnings"]
    assert ("Hugging Face model" if old == "--to_hf" else "Megatron checkpoint") in " ".join(result["notes"])


def test_a_model_in_pickles_is_a_model_too(cli, tiny, tmp_path):
    folder = put(tmp_path / "old", {"config.json": "{}", "pytorch_model.bin": "x"})
    adapter = save_adapter(tmp_path / "adapter", tiny("llama"), target_modules=["q_proj"])
    cli.refuses("convert", adapter, folder, "--to_mcore", "--exist_ok", saying="no whole model")
    result = cli.ok("convert", tiny("llama"), folder, "--exist_ok", "--json").json
    assert result["replaced"] == ["config.json", "pytorch_model.bin"] and not (folder / "pytorch_model.bin").exists()


def test_a_download_in_the_hubs_cache_is_never_replaced(cli, tiny, tmp_path):
    snapshot = shutil.copytree(tiny("qwen3"), tmp_path / "models--a--b/snapshots/abc")
    cli.refuses("convert", tiny("llama"), snapshot, "--to_hf", "--exist_ok", saying="hub's cache")


def test_a_new_folder_that_is_made_while_the_output_is_written(cli, tiny, tmp_path, monkeypatch):
    folder = tmp_path / ("o" * 250)
    once_after(monkeypatch, FileWriter, "finish", lambda: put(folder, {"notes.txt": "mine"}))
    cli.refuses("convert", tiny("llama"), folder, saying="--exist_ok")
    cli.ok("convert", tiny("llama"), folder, "--exist_ok")
    cli.ok("verify", tiny("llama"), folder)
    assert (folder / "notes.txt").read_text() == "mine" and os.listdir(tmp_path) == [folder.name]


def test_a_report_replaces_only_a_page(cli, tiny, tmp_path):
    put(tmp_path, {"earlier": "<!doctype html>", "page.html": "mine", "empty": "", "notes.txt": "mine"})
    command = ("convert", tiny("llama"), tmp_path / "out", "--test_convert_precision", "--dry_run", "--report")
    for name in ("earlier", "page.html", "empty"):
        cli.ok(*command, tmp_path / name)
    for path in (tmp_path / "notes.txt", tiny("qwen3") / "model.safetensors"):
        cli.refuses(*command, path, saying="is no page")


def test_two_models_are_not_one(cli, mcore, tiny):
    folder = mcore("llama")
    shutil.copy(tiny("qwen3") / "model.safetensors", folder)
    cli.refuses("convert", tiny("llama"), folder, "--exist_ok", saying="two models")


def test_an_adapter_does_not_replace_a_model_that_we_did_not_write(cli, own, tiny, tmp_path):
    adapter, folder = save_adapter(tmp_path / "adapter", tiny("llama"), target_modules=["q_proj"]), own("qwen3")
    cli.refuses("convert", adapter, folder, "--to_mcore", "--exist_ok", saying="no whole model")
    out = cli.ok("convert", adapter, folder, "--to_hf", "--merge_lora", "false", "--exist_ok").out
    assert "still holds model.safetensors" in out
    assert (folder / "model.safetensors").read_bytes() == (tiny("qwen3") / "model.safetensors").read_bytes()


LEFTOVERS = ("chat_template.jinja", "added_tokens.json", "adapter_config.json", "additional_chat_templates/a.jinja")


def test_a_leftover_that_changes_what_loads_is_named_and_kept(cli, own, tiny):
    mine = dict.fromkeys(
        (*LEFTOVERS, "consolidated.safetensors", "model.fp16.safetensors", "pytorch_model.bin"), "mine"
    )
    folder = put(own("qwen3"), mine | {"README.md": "mine"})
    warnings = cli.ok("convert", tiny("llama"), folder, "--to_hf", "--exist_ok", "--json").json["warnings"]
    assert [warning.split()[3].rstrip(",") for warning in warnings] == sorted(mine)
    assert all((folder / name).read_text() == "mine" for name in mine)


def test_a_file_of_ours_that_the_user_has_edited_is_theirs(cli, own, tiny, tmp_path):
    source = put(own("qwen3"), {"chat_template.jinja": "old", "added_tokens.json": "{}"})
    cli.ok("convert", source, tmp_path / "out", "--to_hf")
    folder = put(tmp_path / "out", {"chat_template.jinja": "new"})
    out = cli.ok("convert", tiny("llama"), folder, "--to_hf", "--exist_ok").out
    assert "still holds chat_template.jinja" in out and "added_tokens.json" in out
    assert (folder / "chat_template.jinja").read_text() == "new" and not (folder / "added_tokens.json").exists()


@pytest.mark.parametrize("direction", ["--to_hf", "--to_mcore"])
def test_nothing_is_changed_through_a_link_that_leaves_the_folder(cli, mcore, tiny, tmp_path, direction):
    base, folder = mcore("qwen3"), tmp_path / "run"
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("iter_*"))
    (folder / "iter_0000001").symlink_to(base / "iter_0000001")
    before = contents(base), contents(folder)
    cli.refuses("convert", tiny("llama"), folder, direction, "--exist_ok", saying="outside the output")
    assert (contents(base), contents(folder)) == before


def test_a_write_protected_iteration_is_found_before_anything_goes(cli, mcore, tiny, monkeypatch):
    folder, access = mcore("qwen3"), os.access
    before = contents(folder)
    (folder / "iter_0000001").chmod(0o555)
    # root may write anywhere, so the permission is read as any other user's.
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and bool(os.stat(path).st_mode & 0o200))
    for flags in ([], ["--dry_run"]):
        cli.refuses("convert", tiny("llama"), folder, "--exist_ok", *flags, saying="iter_0000001 is write-protected")
    assert contents(folder) == before


def test_a_file_that_cannot_be_replaced_leaves_the_old_output_whole(cli, tiny, small_disk):
    folder = small_disk / "out"
    cli.ok("convert", tiny("qwen3"), folder)
    before = contents(folder)
    subprocess.run(["mount", "--bind", folder / "config.json", folder / "config.json"], check=True)  # as a ConfigMap
    cli.refuses("convert", tiny("llama"), folder, "--exist_ok", saying=["config.json", "left as it was"])
    assert contents(folder, hidden=False) == before


def test_the_moves_of_a_killed_run_spare_what_was_put_there_since(cli, tiny, tmp_path):
    def convert():
        export(ExportArguments(model=tiny("llama"), output_dir=tmp_path))

    assert interrupted(convert, tmp_path, 2, ["os.rename"])
    put(tmp_path, {"config.json": "mine"})
    cli.refuses("convert", tiny("llama"), tmp_path, saying="already exists")
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize("with_its_folder", [False, True])
def test_a_run_whose_staged_file_has_gone_commits_nothing(cli, tiny, tmp_path, monkeypatch, with_its_folder):
    commit = Staging.commit

    def robbed(staging, *moves):
        staging.path_of("model.safetensors").unlink()
        if with_its_folder:
            shutil.rmtree(staging.folder)
        commit(staging, *moves)

    monkeypatch.setattr(Staging, "commit", robbed)
    cli.refuses("convert", tiny("llama"), tmp_path / "out", "--to_hf", saying="is gone from")
    assert not (tmp_path / "out").exists()


def test_an_output_may_not_become_a_part_of_its_source(cli, own, mcore):
    model, root = own("llama"), mcore("llama")
    before = contents(model), contents(root)
    for name in ("release", "iter_0000002", "release/deeper", "rank_0", "outside_model", "adapter_config.json"):
        cli.refuses("convert", model, model / name, saying="taken for a part of the input")
    cli.refuses("convert", root, root / "iter_0000002", saying="taken for a part of the input")
    cli.refuses("convert", root, root / "iter_0000001", "--exist_ok", saying="never written to")
    assert (contents(model), contents(root)) == before
    for source, output in ((model, [model / "mcore"]), (root / "iter_0000001", []), (root, [root / "iter_0000001/hf"])):
        cli.ok("convert", source, *output)
    cli.ok("verify", model, root)


def test_a_report_or_messages_that_would_do_harm_are_refused_first(cli, own, tmp_path):
    source, output = own("llama"), tmp_path / "out"
    (tmp_path / "link.html").symlink_to(source / "config.json")
    os.link(source / "model.safetensors", tmp_path / "hard.html")
    before = contents(source)
    inputs = [source / "model.safetensors", tmp_path / "link.html", tmp_path / "hard.html"]
    for report in (*inputs, source / "tokenizer.json", source, source / "config.json/page.html"):
        cli.refuses("convert", source, output, "--test_convert_precision", "--report", report, saying="--report")
        cli.refuses("verify", source, source, "--logits", "--report", report, saying="--report")
    for report in (output, output / "config.json", output / "iter_0000001/.metadata"):
        cli.refuses("convert", source, output, "--test_convert_precision", "--report", report, saying="--report")
    for messages, saying in (("[{", "cannot be read as JSON"), ('[["hi", "ho"]]', "needs the model's tokenizer")):
        cli.refuses("convert", source, output, "--test_convert_precision", "--messages", messages, saying=saying)
    assert contents(source) == before and not output.exists()


def test_dot_dot_steps_out_of_a_links_target(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("llama"), "runs/7/model"), shutil.copytree(tiny("qwen3"), "model"), os.mkdir("runs/7/saves")
    os.symlink("runs/7/saves", "latest")
    cli.ok("convert", "latest/../model", "latest/../copy", "--to_hf")
    assert_same_bits(Path("runs/7/copy"), tiny("llama"))
    cli.refuses("convert", "missing/../model", saying="missing, which is not a folder")


@pytest.mark.parametrize(("bad", "saying"), [("", "names nothing"), ("hdfs://host/model", "hdfs:// is not supp")])
def test_an_empty_path_or_an_unknown_url_is_bad_usage(cli, tiny, tmp_path, monkeypatch, bad, saying):
    monkeypatch.chdir(tmp_path)
    model = tiny("llama")
    flags = ("--model", "--adapters", "--mcore_adapter", "--output_dir", "--report", "--adapter_config")
    for words in (
        *(("convert", model, flag, bad) for flag in flags),
        *(("convert", model, bad), ("convert", bad), ("export", "--model", model, "--mcore_model", bad)),
        *(("verify", model, bad), ("verify", model, model, "--model", bad), ("inspect", bad)),
    ):
        cli.refuses(*words, saying=saying)
    for name in ("output_dir", "mcore_model", "adapters"):
        with pytest.raises(BridgeError, match=saying):
            ExportArguments(model=model, **{name: bad})
    with pytest.raises(BridgeError, match=saying):
        Bridge.from_pretrained(bad)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["iter_500-hf", "iter_0000500", "release"])
def test_tensors_apart_are_found_whatever_the_folder_is_called(cli, tiny, tmp_path, name):
    projector = {"projector.weight": torch.randn(4, 8)}
    save_file({f"llm.{k}": v for k, v in read_tensors(tiny("llama")).items()} | projector, tmp_path / "run.safetensors")
    folder = tmp_path / "exports" / name
    cli.ok("convert", tmp_path / "run.safetensors", folder, "--model", tiny("llama"))
    cli.ok("convert", folder, tmp_path / "next", "--to_hf")
    assert_same_bits(tmp_path / "next/outside_model", projector)


@pytest.mark.oracle
def test_a_live_save_keeps_to_the_same_rules(tiny, own, tmp_path, one_rank):
    bridge = Bridge.from_pretrained(tiny("llama"))
    models, run = bridge.build_model(), put(tmp_path / "run", RUNS["later iteration"])
    for save in (bridge.save_weights, bridge.save_checkpoint):
        with pytest.raises(BridgeError, match="training run"):
            save(models, run, exist_ok=True)
    assert os.listdir(run) == ["iter_0000020"]
    with pytest.warns(UserWarning, match="still holds adapter_config.json"):
        bridge.save_weights(models, put(own("qwen3"), {"adapter_config.json": json.dumps({})}), exist_ok=True)

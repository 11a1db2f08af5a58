"""`--iteration`, on runs that are finished and on runs that are being written."""

import json
import math
import os
import shutil

import pytest
import torch

from mcore_bridge.transfer.staging import Staging
from tests.support.adapters import ATTENTION, peft_logits, save_adapter
from tests.support.faults import contents
from tests.support.models import assert_close, assert_same_bits, edit_tensors, logits_of
from tests.support.runs import put, save_config, save_megatron, save_tokenizer, save_zero

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def at(tiny, tmp_path):
    """`at(step)` is the model as it is then."""

    def get(step):
        if not (folder := tmp_path / f"models/{step}").exists():
            edit_tensors(shutil.copytree(tiny("llama"), folder), lambda own: own["model.norm.weight"].add_(step))
        return folder

    return get


def of_megatron(run, step, model):
    """Each gives the save's name, and its files in the order in which the trainer writes them."""
    files = contents(save_megatron(run / f"iter_{step:07d}", model, args={}))
    order = sorted(files, key=lambda name: name in (".metadata", "metadata.json"))
    return f"iter_{step:07d}", [
        *(f"iter_{step:07d}/{name}" for name in order),
        put(run, {TRACKER: str(step)}) and TRACKER,
    ]


def of_the_trainer(run, step, model):
    save = save_tokenizer(shutil.copytree(model, run / f"checkpoint-{step}"))
    names = [*sorted(contents(save)), put(save, {"trainer_state.json": "{}"}) and "trainer_state.json"]
    return save.name, [f"{save.name}/{name}" for name in names]


def of_deepspeed(run, step, model):
    save = save_zero(run / f"global_step{step}", model)
    return save.name, [*(f"{save.name}/{name}" for name in contents(save)), "latest"]


@pytest.mark.parametrize("trainer", [of_megatron, of_the_trainer, of_deepspeed])
def test_beside_a_run_that_is_being_written(cli, at, tmp_path, trainer):
    """The command runs in the middle and at the end of every file that the trainer writes."""
    run, served, done = tmp_path / "run", tmp_path / "run-hf", []
    run.mkdir()

    def follow():
        before = contents(run)
        report = cli.ok("convert", run, "--iteration", "all", "--model", at(0), "--torch_dtype", "bf16", "--json").json
        assert contents(run) == before
        return [os.path.basename(result["output_dir"]) for result in report["converted"]]

    assert follow() == []
    for step in (9, 10):
        name, files = trainer(tmp_path / "drafts", step, at(step))
        for file in files:
            data = (tmp_path / "drafts" / file).read_bytes()
            (run / file).parent.mkdir(exist_ok=True)
            if file != files[-1]:
                (run / file).write_bytes(data[: len(data) // 2])
                assert follow() == []
            (run / file).write_bytes(data)
            assert follow() == ([name] if file == files[-1] else [])
        assert_same_bits(served / name, at(step))
        done.append(name)
    assert follow() == [] and sorted(os.listdir(served)) == sorted(done)


@pytest.fixture
def run(at, tmp_path):
    for step in (10, 20, 30):
        of_megatron(tmp_path / "run/checkpoints", step, at(step))
    save_config(tmp_path / "run/checkpoints", at(0))
    return tmp_path / "run"


def test_one_save_is_picked(cli, run, at, tmp_path):
    assert cli.ok("convert", run, "--iteration", 20, "--json").json["output_dir"] == f"{run}-iter_0000020-hf"
    assert_same_bits(tmp_path / "run-iter_0000020-hf", at(20))
    cli.ok("export", "--mcore_model", run, "--iteration", 10, "--output_dir", tmp_path / "ten", "--to_mcore", "true")
    cli.ok("verify", run, tmp_path / "run-iter_0000020-hf", "--iteration", 20)
    assert cli.ok("diff", at(10), run, "--iteration", 10, "--json").json["moved"] == 0
    assert cli.ok("inspect", run, "--iteration", 10, "--json").json["path"].endswith("iter_0000010")
    cli.refuses("convert", run, "--iteration", 25, saying="Its steps: 30, 20, 10.")
    cli.refuses("convert", run, "--iteration", "last", saying="`all`")
    for step in (10, "all"):
        cli.refuses("convert", at(0), "--iteration", step, saying="has none")
        cli.refuses("convert", tmp_path / "none", "--iteration", step, saying="does not exist")


def test_a_run_of_adapters_is_merged_save_by_save(cli, tiny, tmp_path):
    for step in (1, 2):
        save = save_adapter(tmp_path / f"lora/checkpoint-{step}", tiny("llama"), seed=step, target_modules=ATTENTION)
        put(save, {"trainer_state.json": "{}"})
    for number, words in enumerate(([tmp_path / "lora"], [tiny("llama"), "--adapters", tmp_path / "lora"])):
        cli.ok("convert", *words, "--output_dir", tmp_path / str(number), "--iteration", "all", "--torch_dtype", "fp32")
        expected = peft_logits(tiny("llama"), tmp_path / "lora/checkpoint-1")
        assert_close(logits_of(tmp_path / f"{number}/checkpoint-1"), expected)


def test_outputs_never_land_inside_the_run(cli, run, at, tmp_path):
    (tmp_path / "link").symlink_to(run / "checkpoints")
    for output in (run, run / "hf", tmp_path / "link/hf"):
        for step in ("all", 10):
            cli.refuses("convert", run, output, "--iteration", step, saying="inside the run")
    beside = cli.ok("convert", at(10).rename(tmp_path / "checkpoint-4"), tmp_path / "checkpoint-12", "--to_hf")
    assert "is named like a save of the run" in beside.out
    cli.refuses("convert", run, at(0), "--iteration", "all", "--exist_ok", saying="holds a model")


def test_a_damaged_a_busy_and_a_rewritten_save(cli, run, at, tmp_path):
    out, words = tmp_path / "out", ("convert", run, tmp_path / "out", "--iteration", "all")
    os.truncate(run / "checkpoints/iter_0000010/__0_0.distcp", 100)
    (rival := Staging(out / "iter_0000020", inside=False)).lock()
    outcome = cli(*words, "--json")
    rival.release()
    assert outcome.code == 2 and "truncated" in outcome.json["failed"]["iter_0000010"]
    assert outcome.json["passed_over"] == {"iter_0000020": "another run is converting it"}
    assert_same_bits(out / "iter_0000030", at(30))
    for name in ("iter_0000010", "iter_0000030"):
        shutil.rmtree(run / "checkpoints" / name)
    of_megatron(run / "checkpoints", 30, at(31))
    cli.refuses(*words, saying="iter_0000030 was written again after")
    assert "Converted 1 of the 2 saves" in cli.ok(*words, "--exist_ok").out
    assert_same_bits(out / "iter_0000030", at(31)), assert_same_bits(out / "iter_0000020", at(20))


def test_verl_deletes_its_actors_and_leaves_the_rest(cli, at, tmp_path):
    run, out = put(tmp_path / "ppo", {TRACKER: "30"}), tmp_path / "out"
    for step, role in ((10, "actor"), (10, "critic"), (20, "actor"), (30, "actor")):
        save_megatron(run / f"global_step_{step}/{role}/dist_ckpt", at(step if role == "actor" else 0))
        save_config(put(run / f"global_step_{step}", {"data.pt": ""}) / role / "huggingface", at(0))
    cli.ok("convert", run, out, "--iteration", "all")
    for step in (10, 20):
        shutil.rmtree(run / f"global_step_{step}/actor")
    assert "Converted 0 of the 1 saves" in cli.ok("convert", run, out, "--iteration", "all", "--exist_ok").out
    assert_same_bits(out / "global_step_10", at(10))
    cli.refuses("convert", run, "--iteration", 10, saying="no save of step 10")
    cli.refuses("convert", run / "global_step_10", tmp_path / "never", saying="if you mean the critic")
    put(run, {TRACKER: "10"})
    shutil.copytree(run / "global_step_10", run / "global_step_40")
    cli.refuses("convert", run, tmp_path / "never", saying=f"whole, name {run}/global_step_30/actor/dist_ckpt.")


def test_an_abandoned_save_fails_until_it_is_moved_away(cli, at, tmp_path):
    run, words = tmp_path / "run", ("--iteration", "all", "--model", at(0))
    for step in (10, 20):
        of_megatron(run, step, at(step))
    (run / "iter_0000010/.metadata").unlink()
    told = cli("convert", run, *words)
    assert told.code == 2 and "Each start will try iter_0000010 again" in told.out
    (run / "iter_0000010").rename(tmp_path / "abandoned")
    assert "1 had an output already" in cli.ok("convert", run, *words).out


@pytest.mark.parametrize("twin", ["", "-merged"])
def test_ms_swift_on_megatron_writes_its_tracker_first_and_its_link_last(cli, at, tmp_path, twin):
    run, out = tmp_path / "run", tmp_path / "out"

    def converted():
        results = cli.ok("convert", run, out, "--iteration", "all", "--json").json["converted"]
        return [os.path.basename(result["output_dir"]) for result in results]

    for step in (10, 20):
        for name in (f"checkpoint-{step}", f"checkpoint-{step}{twin}"):
            save = put(run / name, {TRACKER: str(step), "args.json": json.dumps({"model": str(at(0))})})
            (save / f"iter_{step:07d}").mkdir(exist_ok=True)
            torch.save({}, save / f"iter_{step:07d}/common.pt")
            assert not converted()
        shutil.copy(at(step) / "model.safetensors", save)
        assert not converted()
        shutil.copy(at(step) / "config.json", save)
        assert step == 10 or not converted()
        (run / "last-checkpoint").unlink(missing_ok=True)
        (run / "last-checkpoint").symlink_to(f"checkpoint-{step}")
        assert converted() == [save.name]
        assert_same_bits(out / save.name, at(step))
    cli.ok("convert", run, tmp_path / "last", "--to_hf")
    assert_same_bits(tmp_path / "last", at(20))


def test_accelerates_other_ranks_do_not_wait_for_the_first(cli, tmp_path):
    run = put(tmp_path / "run", {"checkpoint_0/random_states_1.pkl": ""})
    assert list(cli.ok("convert", run, "--iteration", "all", "--json").json["passed_over"]) == ["checkpoint_0"]


@pytest.mark.slow
def test_an_output_that_failed_its_check_fails_every_start(cli, run, at, tmp_path):
    out, flags = tmp_path / "out", ("--iteration", "all", "--test_convert_precision", "--json")
    shutil.rmtree(run / "checkpoints/iter_0000020")
    edit_tensors(at(40), lambda own: own["model.norm.weight"].fill_(math.nan))
    of_megatron(run / "checkpoints", 40, at(40))
    for converted in (3, 1):
        outcome = cli("convert", run, out, *flags)
        assert outcome.code == 1 and len(outcome.json["converted"]) == converted
        assert not (last := outcome.json["converted"][-1])["precision"]["passed"]
    assert last["resumed_bytes"] >= last["bytes"]
    assert "the logits check failed for iter_0000040" in cli("convert", run, out, *flags[:-1]).out
    cli.ok("convert", run, out, "--iteration", "all")
    assert sorted(os.listdir(out)) == ["iter_0000010", "iter_0000030", "iter_0000040"]
    assert not cli.ok("convert", run, out, *flags).json["converted"]


def test_an_output_is_held_against_its_save(cli, run, at, tmp_path):
    out, flags = tmp_path / "out", ("--iteration", "all", "--json")
    cli.ok("convert", run / "checkpoints/iter_0000010", out / "iter_0000010")
    assert len(cli.ok("convert", run, out, *flags).json["converted"]) == 2
    of_the_trainer(tmp_path / "other", 20, at(5)), (out / "iter_0000020").rename(out / "checkpoint-20")
    cli.refuses("convert", tmp_path / "other", out, *flags, "--exist_ok", saying=f"was made from {run}")
    (out / "checkpoint-20").rename(out / "iter_0000020"), (out / "iter_0000020/model.safetensors").unlink()
    passed = cli.ok("convert", run, out, *flags, "--torch_dtype", "float32").json["passed_over"]
    assert "lacks model.safetensors" in passed["iter_0000020"] and "another --torch_dtype" in passed["iter_0000030"]
    shutil.rmtree(run / "checkpoints/iter_0000010"), (run / "checkpoints/iter_0000030/__0_0.distcp").touch()
    put(out, {".iter_0000010.mcore-bridge-partial/job/a.part": "x"})
    report = cli.ok("convert", run.rename(tmp_path / "moved"), out, *flags).json
    assert "may have been written again" in report["passed_over"]["iter_0000030"] and "Removed" in report["notes"][0]
    assert len(cli.ok("convert", tmp_path / "moved", out, *flags, "--exist_ok").json["converted"]) == 2
    assert sorted(os.listdir(out)) == ["iter_0000010", "iter_0000020", "iter_0000030"]


@pytest.mark.slow
def test_the_weekly_work_in_a_bucket(cli, run, at, bucket):
    words = "convert", bucket.upload(run, "run"), "--iteration", "all"
    assert "Converted 3 of the 3" in cli.ok(*words).out and "3 had an output already" in cli.ok(*words).out
    cli.ok(
        "average", bucket / "run-hf/iter_0000020", bucket / "run/checkpoints/iter_0000020", "--output_dir", bucket / "m"
    )
    assert cli.ok("diff", bucket / "m", at(20), "--json", "--report", bucket / "pages/diff.html").json["moved"] == 0

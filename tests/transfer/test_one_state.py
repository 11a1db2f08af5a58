"""One output comes from one state of its inputs."""

import os
import shutil
import signal
import zipfile
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from mcore_bridge import Bridge, BridgeError, ExportArguments, export
from mcore_bridge.bridge import loading
from mcore_bridge.conversion import run
from mcore_bridge.conversion.resolve import resolve
from tests.support import torch_dist
from tests.support.adapters import save_adapter
from tests.support.cases import Case, Tiny, out
from tests.support.faults import contents, flip_a_bit, interrupted, once_after
from tests.support.models import assert_same_bits, edit_json, edit_tensors, read_json, read_tensors


def save_again(folder):
    edit_tensors(folder, lambda tensors: [tensor.neg_() for tensor in tensors.values()])


def swap_keeping_size_and_time(folder):
    status = (folder / "model.safetensors").stat()
    save_again(folder)
    os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "model.safetensors": save_again,
    "/model.safetensors": swap_keeping_size_and_time,
    "llama/model.safetensors": lambda folder: os.truncate(folder / "model.safetensors", 9000),
    "config.json": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.002),
    "generation_config.json": lambda folder: (folder / "generation_config.json").unlink(),
    "args.json": lambda folder: edit_json(folder / "args.json", template="other"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_file_that_changes_while_the_job_plans(cli, own, tmp_path, monkeypatch, name):
    source = own("llama")
    (source / "args.json").write_text("{}")
    once_after(monkeypatch, run, "make_plan", lambda: CHANGES[name](source))
    cli.refuses("convert", source, tmp_path / "out", saying=["source changed", name])
    assert os.listdir(tmp_path) == ["llama"]


def test_what_does_not_shape_the_output_may_change(cli, mcore, tiny, tmp_path, monkeypatch):
    root = mcore("llama")
    for name in ("train_log.txt", "pretrain.py", "wandb_settings.json"):
        (root / name).write_text("{}")

    def train_on():
        shutil.copytree(root / "iter_0000001", root / "iter_0000002")
        (root / "latest_checkpointed_iteration.txt").write_text("2")
        (root / "train_log.txt").write_text("iteration 2")
        (root / "config.json").write_bytes((root / "config.json").read_bytes())

    once_after(monkeypatch, run, "make_plan", train_on)
    assert "pretrain.py, train_log.txt, wandb_settings.json" in cli.ok("convert", root, tmp_path / "out").out
    assert not [name for name in contents(tmp_path / "out") if name.endswith((".txt", ".py", "settings.json"))]
    assert_same_bits(tmp_path / "out", tiny("llama"))


def test_a_text_that_grows_beside_a_model_fails_nothing(cli, own, tmp_path, monkeypatch):
    source = own("llama")
    (source / "notes.txt").write_text("one")
    once_after(monkeypatch, run, "make_plan", lambda: (source / "notes.txt").write_text("one, two"))
    cli.ok("convert", source, tmp_path / "out")
    cli.ok("verify", tmp_path / "out")


def test_each_setting_is_in_the_resume_key_unless_it_is_known_not_to_matter(tiny, tmp_path):
    args = ExportArguments(model=tiny("llama"), output_dir=tmp_path, num_labels=2, threads=2, max_memory="9GB")
    stated = {option.name for option in fields(args) if getattr(args, option.name) is not None}
    harmless = {"output_dir", "exist_ok", "dry_run", "threads", "max_memory"}
    assert stated - resolve(args).shaping.keys() == harmless | {
        *("test_convert_precision", "test_convert_dtype", "trust_remote_code")
    }


def test_a_corrected_alpha_is_not_resumed_onto(cli, fixtures, tmp_path):
    adapter = Path(shutil.copytree(fixtures / "peers/nvb-lora-qwen3/mcore", tmp_path / "lora"))
    adapter.chmod(0o755)

    def convert(name):
        model = fixtures / "peers/nvb-lora-qwen3/hf"
        return export(ExportArguments(mcore_adapter=adapter, model=model, to_hf=True, output_dir=tmp_path / name))

    (adapter / "run_config.yaml").write_text("peft: {dim: 4, alpha: 4}")
    assert interrupted(lambda: convert("out"), tmp_path, 0, ["os.truncate"]) == -signal.SIGKILL
    (adapter / "run_config.yaml").write_text("peft: {dim: 4, alpha: 8}")
    assert convert("out").resumed_bytes == 0
    assert contents(tmp_path / "out") == contents(Path(convert("fresh").output_dir))


def as_views_of_one_storage(tiny, path):
    """As ZeRO saves them, with a gap at the end that no tensor covers. Returns where the storage starts and ends."""
    tensors = read_tensors(tiny("llama"))
    flat = torch.cat([*(tensor.flatten() for tensor in tensors.values()), torch.ones(8).bfloat16()])
    views = flat.split([*(tensor.numel() for tensor in tensors.values()), 8])
    torch.save({name: view.view(tensors[name].shape) for name, view in zip(tensors, views, strict=False)}, path)
    start = path.read_bytes().index(flat[:16].view(torch.uint8).numpy().tobytes())
    return start, start + flat.nbytes


@pytest.mark.parametrize("place", [0, 1])
def test_damage_in_a_storage_of_views_is_found(cli, tiny, tmp_path, place):
    source = tmp_path / "model.pt"
    offset = as_views_of_one_storage(tiny, source)[place] - place
    cli.ok("convert", source, tmp_path / "good", "--model", tiny("llama"))
    flip_a_bit(source, offset)
    assert zipfile.ZipFile(source).testzip()
    cli.refuses("convert", source, tmp_path / "bad", "--model", tiny("llama"), saying=[source, "is damaged"])
    assert not (tmp_path / "bad").exists()


def with_a_damaged_padded_chunk(root):
    name = "embedding.word_embeddings.weight"
    torch_dist.edit_tensors(root, lambda ts: ts.update({name: torch.cat([ts[name], ts[name].new_zeros(53, 32)])}))
    place = next(place for key, place in torch_dist.read_metadata(root).storage_data.items() if key.fqn == name)
    flip_a_bit(torch_dist.iteration(root) / place.relative_path, place.offset + place.length // 2)
    return root


@pytest.mark.oracle
def test_damage_in_a_chunk_with_padding_is_found(cli, mcore, tiny, one_rank):
    root = with_a_damaged_padded_chunk(mcore("llama"))
    for flags in ([], ["--via", "model"]):
        cli.refuses("convert", root, *flags, saying=["word_embeddings", "is damaged"])
    bridge = Bridge.from_pretrained(tiny("llama"))
    with pytest.raises(BridgeError, match="is damaged"):
        bridge.load_weights(bridge.build_model(), root)


def test_damage_in_what_a_killed_run_had_copied_is_found(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("mcore_bridge.formats.output.SEGMENT_BYTES", 1 << 16)
    source = tmp_path / "model.pt"
    flip_a_bit(source, as_views_of_one_storage(tiny, source)[0] + 5000)
    words = "convert", source, tmp_path / "out", "--model", tiny("llama"), "--threads", 1
    assert interrupted(lambda: cli(*words), tmp_path, 1, ["pwrite"]) == -signal.SIGKILL
    cli.refuses(*words, saying="is damaged")


def test_a_safetensors_file_is_held_against_its_manifest(cli, tiny, tmp_path):
    cli.ok("convert", tiny("llama"), tmp_path / "ours", "--to_hf")
    assert not cli.ok("convert", tmp_path / "ours", tmp_path / "a", "--json").json["warnings"]
    flip_a_bit(tmp_path / "ours/model.safetensors", 50_000)
    (warning,) = cli.ok("convert", tmp_path / "ours", tmp_path / "b", "--json").json["warnings"]
    assert "ours/model.safetensors does not have the CRC-32" in warning


def killed_in_the_check(cli, words, monkeypatch):
    from mcore_bridge.conversion import check

    with monkeypatch.context() as patch:
        patch.setattr(check, "compare_logits", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        assert interrupted(lambda: cli(*words), "", -1) == -signal.SIGKILL


def test_a_job_killed_in_its_check_finishes_on_a_rerun(cli, tiny, tmp_path, monkeypatch):
    adapter, output = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=["o_proj"]), tmp_path / "out"
    words = "convert", tiny("llama"), output, "--to_hf", "--adapters", adapter, "--test_convert_precision"
    for _ in range(2):
        killed_in_the_check(cli, words, monkeypatch)
        assert list(output.glob(".check-*"))
    cli.refuses("convert", tiny("qwen3"), output, saying="already exists")
    cli.ok(*words, "--dry_run")
    result = cli.ok(*words, "--json").json
    assert result["precision"]["passed"] and result["resumed_bytes"] >= result["bytes"]
    assert not list(tmp_path.rglob(".*"))
    cli.refuses(*words, saying="already exists")


def test_a_rerun_takes_no_edited_output_for_its_own(cli, tiny, tmp_path, monkeypatch):
    words = "convert", tiny("llama"), tmp_path / "out", "--to_hf", "--test_convert_precision"
    killed_in_the_check(cli, words, monkeypatch)
    flip_a_bit(tmp_path / "out/model.safetensors", 50_000)
    cli.refuses(*words[:-1], saying="already exists")
    cli.ok(*words[:-1], "--exist_ok")
    assert_same_bits(tmp_path / "out", tiny("llama"))


def test_no_other_run_replaces_an_output_during_its_check(cli, tiny, tmp_path, monkeypatch):
    def second_run():
        with pytest.raises(BridgeError, match="Another run"):
            export(ExportArguments(model=tiny("qwen3"), output_dir=tmp_path / "out", exist_ok=True))

    once_after(monkeypatch, run, "write", second_run)
    cli.ok("convert", tiny("llama"), tmp_path / "out", "--to_hf", "--test_convert_precision")


@pytest.mark.oracle
def test_a_bridge_saves_after_its_source_is_deleted(own, tiny, tokenizer, tmp_path, one_rank):
    source = own("llama")
    tokenizer.save_pretrained(source)
    before, bridge = contents(source), Bridge.from_pretrained(source)
    models = bridge.build_model()
    bridge.load_weights(models, source)
    shutil.rmtree(source)
    bridge.save_weights(models, tmp_path / "hf")
    bridge.save_checkpoint(models, tmp_path / "mcore")
    for folder in (tmp_path / "hf", tmp_path / "mcore"):
        assert all(contents(folder)[name] == before[name] for name in ("tokenizer.json", "generation_config.json"))
        assert read_json(folder / "tokenizer_config.json")["unk_token"] == tokenizer.unk_token
    assert_same_bits(tmp_path / "hf", tiny("llama"))


@pytest.mark.oracle
def test_a_save_that_lands_during_a_load(own, monkeypatch, one_rank):
    source = own("llama")
    bridge = Bridge.from_pretrained(source)
    once_after(monkeypatch, loading, "_fitted", lambda: save_again(source))
    with pytest.raises(BridgeError, match="source changed"):
        bridge.load_weights(bridge.build_model(), source)


def damaged_views(stage):
    source = stage.folder / "model.pt"
    flip_a_bit(source, as_views_of_one_storage(stage.tiny, source)[0])
    return ["convert", source, out(stage), "--model", stage.tiny("llama")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("two-iterations", "command_line.ranks_that_read_two_saves", 2, source=Tiny("llama").converted(), out=out),
        Case("shared-checksum", "command_line.command", 2, words=damaged_views, code=2, saying="is damaged"),
    ],
)
def test_ranks_hold_their_inputs_together(launched, case):
    launched(case)

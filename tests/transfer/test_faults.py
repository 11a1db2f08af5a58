"""Real kills and a really full disk. Whatever happens, the same command ends with the bits of an undisturbed run."""

import errno
import fcntl
import itertools
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

from mcore_bridge import BridgeError, ExportArguments, export
from mcore_bridge.checkpoints.sources import detect_format
from mcore_bridge.transfer.file_writer import FileWriter
from mcore_bridge.transfer.staging import Staging
from tests.support.faults import MOVES, contents, interrupted

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """So that a few megabytes have as many segments as a few gigabytes do."""
    for name in ("torch_dist.writer.CHUNK_BYTES", "torch_dist.writer.SEGMENT_BYTES", "output.SEGMENT_BYTES"):
        monkeypatch.setattr(f"mcore_bridge.formats.{name}", 1 << 16)


@pytest.fixture
def source(tiny):
    return tiny("llama", hidden_size=256, intermediate_size=512)


def convert(source, output, **options):
    source = {"mcore_model" if detect_format(str(source)) == "torch_dist" else "model": source}
    return export(ExportArguments(**source, output_dir=output, **{"max_shard_size": "2MB"} | options))


def kill_while_writing(source, output, writes, **options):
    assert interrupted(lambda: convert(source, output, **options), output, writes, ["pwrite"]) == -signal.SIGKILL


def looks_like_a_checkpoint(folder):
    """To Megatron, which follows the tracker, or to transformers, which needs the config and the weights."""
    has_weights = (folder / "model.safetensors").exists() or (folder / "model.safetensors.index.json").exists()
    return (folder / "latest_checkpointed_iteration.txt").exists() or (
        has_weights and (folder / "config.json").exists()
    )


@pytest.mark.slow
@pytest.mark.parametrize("to_hf", [False, True])
def test_killed_at_twenty_seeded_moments(source, tmp_path, to_hf):
    if to_hf:
        source = Path(convert(source, tmp_path / "mcore").output_dir)
    convert(source, tmp_path / "undisturbed")
    expected, before, rng = contents(tmp_path / "undisturbed"), contents(source), random.Random(to_hf)
    place, kills, resumed = tmp_path / "place", 0, 0
    output = place / "out"
    while kills < 20:
        shutil.rmtree(place, ignore_errors=True)
        (output if rng.random() < 0.5 else place).mkdir(parents=True)
        code = interrupted(lambda: convert(source, output), place, rng.randrange(260))
        assert code in (0, -signal.SIGKILL)
        kills += code != 0
        if not looks_like_a_checkpoint(output):
            resumed += convert(source, output).resumed_bytes > 0
            assert not list(place.rglob("*partial*"))
        assert contents(output, hidden=False) == expected
    assert resumed >= 10 and contents(source) == before


@pytest.mark.slow
@pytest.mark.parametrize(("before", "to_hf"), [(None, False), ("mixtral", False), ("mixtral", True)])
def test_killed_at_each_rename_the_output_is_the_old_or_the_new_or_none(tiny, tmp_path, before, to_hf):
    options = {"to_hf": to_hf, "exist_ok": True}
    convert(tiny("llama"), tmp_path / "new", **options)
    if before:
        convert(tiny(before), tmp_path / "old", max_shard_size="200kB", **options)
    new, old, output = contents(tmp_path / "new"), contents(tmp_path / "old"), tmp_path / "place/out"
    states = set()
    for step in itertools.count():
        shutil.rmtree(output.parent, ignore_errors=True)
        shutil.copytree(tmp_path / "old", output) if before else output.parent.mkdir()
        if not interrupted(lambda: convert(tiny("llama"), output, **options), output.parent, step, MOVES):
            break
        found = contents(output, hidden=False)
        states.add("old" if found == old else "new" if found == new else "none")
        # transformers needs no index beside a single file, and it is the first to go and the last to come.
        unindexed = [{name: data for name, data in files.items() if name != INDEX} for files in (old, new)]
        assert found in (old, new, *unindexed) or not looks_like_a_checkpoint(output)
        convert(tiny("llama"), output, **options)
        assert contents(output) == new and os.listdir(output.parent) == ["out"]
    assert states == ({"old", "none", "new"} if before else {"old", "new"})


@pytest.mark.parametrize("to_hf", [False, True])
def test_killed_at_80_percent_at_most_30_are_written_again(source, tmp_path, monkeypatch, to_hf):
    sizes, pwrite = [], os.pwrite

    def written_by(output):
        sizes.clear()
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", lambda *args: sizes.append(len(args[1])) or pwrite(*args))
            convert(source, output, to_hf=to_hf, threads=4)
        return sum(sizes)

    total = written_by(tmp_path / "undisturbed")
    writes = next(count for count, done in enumerate(itertools.accumulate(sizes)) if done >= 0.8 * total)
    kill_while_writing(source, tmp_path / "out", writes, to_hf=to_hf, threads=4)
    assert 0.15 * total < written_by(tmp_path / "out") <= 0.3 * total
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")


def test_ctrl_c(cli, source, tmp_path):
    words = "convert", source, tmp_path / "out", "--threads", 1
    assert interrupted(lambda: sys.exit(cli(*words).code), tmp_path, 20, ["pwrite"], signal.SIGINT) == 130
    assert not (tmp_path / "out").exists()
    assert "was already there" in cli.ok(*words).out
    cli.ok("verify", source, tmp_path / "out")


def fill(disk):
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free))


def test_a_disk_that_fills_up(cli, source, tmp_path, small_disk, monkeypatch):
    output, writes, pwrite = small_disk / "out", itertools.count(), os.pwrite

    def write_while_another_fills(*args):
        if next(writes) == 20:
            fill(small_disk)
        return pwrite(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_while_another_fills)
        cli.refuses("convert", source, output, "--threads", 1, saying=["filled up", output, "resumes"])
    assert not output.exists()
    cli.refuses("convert", source, output, saying=[output, "Free some space"])
    (small_disk / "ballast").unlink()
    assert cli.ok("convert", source, output, "--json").json["resumed_bytes"] > 1 << 20
    cli.ok("convert", source, tmp_path / "undisturbed")
    assert contents(output) == contents(tmp_path / "undisturbed")


def test_too_little_space_is_reported_before_the_start(cli, source, small_disk):
    (small_disk / "ballast").write_bytes(bytes(6 << 20))
    cli.refuses("convert", source, small_disk / "out", saying=["more bytes", "free"])
    assert os.listdir(small_disk) == ["ballast"]


@pytest.mark.parametrize("change", ["weights", "config", "flags"])
def test_nothing_is_kept_once_the_source_or_the_flags_changed(source, tmp_path, change):
    source = shutil.copytree(source, tmp_path / "source")
    kill_while_writing(source, tmp_path / "out", 30)
    if change == "weights":
        with (source / "model.safetensors").open("r+b") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            file.write(bytes(1 << 21))
    elif change == "config":
        (source / "config.json").write_text((source / "config.json").read_text().replace("0.001", "0.002"))
    options = {"torch_dtype": "float16"} if change == "flags" else {}
    assert convert(source, tmp_path / "out", **options).resumed_bytes == 0
    convert(source, tmp_path / "undisturbed", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")


def test_what_a_power_cut_lost_is_written_again(source, tmp_path):
    kill_while_writing(source, tmp_path / "out", 50)
    for part in tmp_path.rglob("*.part"):
        with part.open("r+b") as file:
            file.write(bytes(100_000))
    for journal in tmp_path.rglob("journal.*"):
        journal.write_bytes(journal.read_bytes()[:-3] + bytes(40))
    assert convert(source, tmp_path / "out").resumed_bytes
    convert(source, tmp_path / "undisturbed")
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")


def test_it_resumes_though_the_folder_was_made_in_between(source, tmp_path):
    kill_while_writing(source, tmp_path / "out", 30)
    (tmp_path / "out").mkdir()
    assert convert(source, tmp_path / "out").resumed_bytes
    assert not list(tmp_path.rglob("*partial*"))


def test_files_deleted_after_a_kill_among_the_renames_are_written_again(cli, tiny, tmp_path):
    assert interrupted(lambda: convert(tiny("llama"), tmp_path), tmp_path, 4, ["os.rename"])
    shutil.rmtree(tmp_path / "iter_0000001")
    convert(tiny("llama"), tmp_path, exist_ok=True)
    cli.ok("verify", tmp_path)


def after_writing(monkeypatch, action):
    """Once, in the next run, when its weights are staged."""
    finish = FileWriter.finish

    def late(*args):
        monkeypatch.setattr(FileWriter, "finish", finish)
        action()
        return finish(*args)

    monkeypatch.setattr(FileWriter, "finish", late)


def test_a_source_that_changes_meanwhile(cli, own, tmp_path, monkeypatch):
    source = own("llama")
    after_writing(monkeypatch, lambda: os.utime(source / "model.safetensors", ns=(0, 0)))
    cli.refuses("convert", source, tmp_path / "out", saying="source changed")
    assert os.listdir(tmp_path) == ["llama"]


@pytest.mark.parametrize("made", ["never", "before", "in between"])
def test_a_second_run_is_turned_away(cli, tiny, tmp_path, monkeypatch, made):
    output = tmp_path / "out"

    def second_run():
        if made == "in between":
            output.mkdir()
        with pytest.raises(BridgeError, match="Another run"):
            convert(tiny("qwen3"), output, exist_ok=True)

    if made == "before":
        output.mkdir()
    after_writing(monkeypatch, second_run)
    convert(tiny("llama"), output)
    cli.ok("verify", tiny("llama"), output)


def begin(staging, job):
    staging.acquire(job)
    staging.start(job)


def test_without_locks_the_later_run_wins_whole(cli, tiny, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    earlier, later = Staging(tmp_path / "out", inside=False), Staging(tmp_path / "out", inside=False)
    begin(earlier, "one job")
    begin(later, "another")
    later.path_of("weights").write_text("later")
    with pytest.raises(FileNotFoundError):
        earlier.path_of("weights").write_text("earlier")
    earlier.remove()
    later.commit(["weights"], [], [])
    later.remove()
    assert contents(tmp_path) == {"out/weights": b"later"}


def test_an_error_among_the_renames_loses_no_staged_file(tmp_path, monkeypatch):
    """A save from memory cannot be made again, and by then the old markers are gone."""
    staging = Staging(tmp_path, inside=True)
    begin(staging, "a save")
    staging.path_of("sub/weights").write_text("new")
    (tmp_path / "sub").touch()
    with pytest.raises(OSError):
        staging.commit(["sub/weights"], [], [])
    staging.remove()
    (tmp_path / "sub").unlink()
    following = Staging(tmp_path, inside=True)
    begin(following, "the next save")
    following.remove()
    assert contents(tmp_path) == {"sub/weights": b"new"}


def test_a_read_error_names_the_file_and_keeps_the_work(cli, source, tmp_path, monkeypatch):
    reads, preadv = itertools.count(), os.preadv

    def flaky(*args):
        if next(reads) == 60:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*args)

    monkeypatch.setattr(os, "preadv", flaky)
    cli.refuses("convert", source, tmp_path / "out", saying=["Input/output", source / "model.safetensors"])
    assert cli.ok("convert", source, tmp_path / "out", "--json").json["resumed_bytes"]


def test_exist_ok_over_an_output_of_the_other_format(cli, mcore, tiny):
    output = mcore("llama")
    cli.ok("convert", tiny("qwen3"), output, "--to_hf", "--exist_ok")
    assert detect_format(str(output)) == "huggingface"
    cli.ok("verify", tiny("qwen3"), output)


def test_an_output_that_a_link_makes_the_source_is_refused(cli, own, mcore, tmp_path):
    original, view = own("llama"), tmp_path / "view"
    shutil.copytree(original, view, copy_function=os.symlink)
    root = mcore("llama")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/iter_0000001").symlink_to(root / "iter_0000001")
    before = contents(original), contents(root)
    flags = "--exist_ok", "--torch_dtype", "fp16"
    cli.refuses("convert", view, original, "--to_hf", *flags, saying="never written to")
    cli.refuses("convert", root, tmp_path / "out", "--to_mcore", *flags, saying="never written to")
    assert (contents(original), contents(root)) == before


def test_an_output_that_cannot_be_made_is_refused_before_the_start(cli, tiny, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "taken/config.json").mkdir(parents=True)
    for output in ("file", "file/out", "dangling"):
        cli.refuses("convert", tiny("llama"), tmp_path / output, saying="is not a folder")
    cli.refuses("convert", tiny("llama"), tmp_path / "taken", "--exist_ok", saying="in the way")


@pytest.mark.parametrize("direction", ["--to_mcore", "--to_hf"])
def test_the_manifest_finds_later_damage_to_any_file(cli, tiny, tmp_path, direction):
    cli.ok("convert", tiny("llama"), tmp_path, direction)
    files = contents(tmp_path)
    del files["mcore_bridge_manifest.json"]
    for name, content in files.items():
        for damage in (content[:-1] + bytes([content[-1] ^ 1]), content[:-1], None):
            (tmp_path / name).unlink() if damage is None else (tmp_path / name).write_bytes(damage)
            outcome = cli("verify", tmp_path, "--json")
            assert outcome.code == 1 and list(outcome.json["differences"]) == [name]
        (tmp_path / name).write_bytes(content)
    cli.ok("verify", tmp_path)

"""An output appears whole or not at all."""

import errno
import os
from pathlib import Path

import pytest

from mcore_bridge.transfer.file_writer import FileWriter
from tests.support.models import assert_same_bits


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


@pytest.mark.parametrize("existing", [False, True])
def test_a_failed_run_leaves_nothing_that_looks_like_a_checkpoint(cli, tiny, tmp_path, monkeypatch, existing):
    output = tmp_path / "out"
    if existing:
        output.mkdir()

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as broken:
        broken.setattr(FileWriter, "finish", fail)
        cli.refuses("convert", tiny("llama"), output, saying="Input/output error")
    assert visible(output if existing else tmp_path) == []
    assert not list(tmp_path.rglob("*.distcp"))
    cli.ok("convert", tiny("llama"), output)
    cli.ok("verify", tiny("llama"), output)
    assert not list(tmp_path.rglob("*partial*"))


@pytest.mark.parametrize(
    ("direction", "last"),
    [("--to_mcore", "latest_checkpointed_iteration.txt"), ("--to_hf", "model.safetensors.index.json")],
)
def test_in_a_mounted_folder_the_marker_arrives_last(cli, tiny, tmp_path, monkeypatch, direction, last):
    (tmp_path / "lost+found").mkdir()
    identity, arrivals, replace = tmp_path.stat().st_ino, [], Path.replace

    def watched(source, target):
        assert tmp_path in source.parents  # A rename from outside would cross file systems.
        arrivals.append(Path(target).name)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    cli.ok("convert", tiny("llama"), tmp_path, direction)
    assert arrivals[-1] == last and tmp_path.stat().st_ino == identity


@pytest.mark.parametrize("direction", ["--to_mcore", "--to_hf"])
def test_exist_ok_replaces_the_old_output_and_keeps_the_users_files(cli, tiny, tmp_path, direction):
    output, fresh = tmp_path / "out", tmp_path / "fresh"
    cli.ok("convert", tiny("mixtral"), output, direction, "--max_shard_size", "50kB")
    (output / "notes.md").write_text("mine")
    cli.refuses("convert", tiny("llama"), output, direction, saying="--exist_ok")
    cli.ok("convert", tiny("llama"), output, direction, "--exist_ok")
    cli.ok("convert", tiny("llama"), fresh, direction)
    (fresh / "notes.md").write_text("mine")
    contents = [{p.relative_to(f): p.read_bytes() for p in f.rglob("*") if p.is_file()} for f in (output, fresh)]
    assert contents[0] == contents[1]


def test_a_file_system_without_direct_writes(cli, tiny, tmp_path, monkeypatch):
    real_open, refused = os.open, []

    def picky(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", picky)
    cli.ok("convert", tiny("llama"), tmp_path / "out", "--to_hf")
    assert refused
    assert_same_bits(tmp_path / "out", tiny("llama"))

"""Mounts of buckets, file systems that cannot rename, and ranks whose caches hide each other's work."""

import errno
import os
import shutil
import signal
import sys

import pytest

from mcore_bridge import Bridge, BridgeError, ExportArguments, export
from mcore_bridge.storage import reading
from tests.support import servers
from tests.support.faults import contents, interrupted
from tests.support.models import assert_same_bits, read_tensors


def needs_fuse(program):
    if not (shutil.which(program) and os.access("/dev/fuse", os.W_OK) and os.geteuid() == 0):
        pytest.skip(f"needs {program} on the PATH and the right to mount; .ci/servers installs it")


@pytest.fixture
def cannot_rename(monkeypatch):
    def refuse(what):
        for name in ("rename", "replace"):

            def picky(source, target, real=getattr(os, name)):  # noqa: B008
                if what == "anything" or os.path.isdir(source):
                    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
                return real(source, target)

            monkeypatch.setattr(os, name, picky)

    return refuse


@pytest.mark.parametrize("what", ["folders", "anything"])
def test_without_renames_every_kill_is_resumed(tiny, on_disk, tmp_path, cannot_rename, what):
    expected, source = on_disk(tiny("llama"), "--max_shard_size", "60kB"), tiny("llama")
    cannot_rename(what)
    for step in range(0, 1000, 3):
        output = tmp_path / str(step) / "out"

        def convert(output=output):
            export(ExportArguments(model=source, output_dir=output, max_shard_size="60kB", threads=1))

        code = interrupted(convert, output.parent, step)
        left = contents(output, hidden=False)
        assert not left.get("latest_checkpointed_iteration.txt") or left == expected
        if left != expected or any(path.name in ("sealed", "begun") for path in output.rglob("*")):
            convert()
            assert contents(output.parent) == {f"out/{name}": data for name, data in expected.items()}
        if code != -signal.SIGKILL:
            break
    assert code == 0 and step > 30


def test_what_needs_renames_is_refused_before_a_weight_is_written(cli, tiny, own, tmp_path, cannot_rename, one_rank):
    old, bridge = own("qwen3"), Bridge.from_pretrained(tiny("llama"))
    models = bridge.build_model()
    cannot_rename("anything")
    cli.refuses("convert", tiny("llama"), old, "--to_hf", "--exist_ok", saying="cannot rename files")
    assert contents(old) == contents(tiny("qwen3"))
    for options in ({}, {"iteration": 1}):
        with pytest.raises(BridgeError, match="cannot rename"):
            bridge.save_checkpoint(models, tmp_path / "run", **options)
    assert not contents(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["off", pytest.param("writes", marks=pytest.mark.exhaustive)])
def test_onto_and_from_a_real_rclone_mount(cli, bucket, large, tiny, on_disk, tmp_path, cache, one_rank):
    needs_fuse("rclone")
    point = tmp_path / "mount"
    options = "--vfs-cache-mode", cache, "--vfs-write-back", "0s", "--cache-dir", tmp_path / "cache"
    with servers.mounted(["rclone", "mount", f"minio:{bucket.name}", point, *options], point):
        cli.ok("convert", large, point / "mcore", "--max_shard_size", "20MB")
        cli.ok("convert", tiny("llama"), point / "hf", "--to_hf")
        cli.ok("convert", point / "mcore", point / "hf", "--exist_ok", "--test_convert_precision")
        cli.refuses("convert", bucket / "mcore", point / "mcore", "--exist_ok", saying="is never written to")
        cli.ok("convert", tiny("llama"), point / "via", "--via", "model")
        cli.ok("verify", point / "via", tiny("llama"))
        bridge = Bridge.from_pretrained(tiny("llama"))
        bridge.load_weights(models := bridge.build_model(), tiny("llama"))
        bridge.save_checkpoint(models, point / "run", iteration=2)
        cli.ok("verify", point / "run", tiny("llama"))
    assert bucket.contents("mcore") == on_disk(large, "--max_shard_size", "20MB")
    assert_same_bits(bucket.download("hf", tmp_path / "hf"), large)


def test_on_a_network_neighbouring_reads_are_merged(cli, tiny, tmp_path, monkeypatch):
    source, reads, opens, preadv, real_open = tiny("qwen3_moe"), [], [], os.preadv, os.open
    monkeypatch.setattr(reading, "kinds_of_mount", lambda: lambda path: ("lustre", "server:/scratch"))
    monkeypatch.setattr(os, "preadv", lambda *args: reads.append(args) or preadv(*args))
    monkeypatch.setattr(
        os, "open", lambda path, *rest, **more: opens.append(str(path)) or real_open(path, *rest, **more)
    )
    cli.ok("convert", source, tmp_path / "mcore"), cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", source)
    assert sum(name.endswith((".safetensors", ".distcp")) for name in opens) == 2
    assert 0 < len(reads) < len(read_tensors(source)) / 10


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_ranks_whose_mounts_remember_that_a_name_was_absent(tiny, tmp_path, start, killed):
    """Two nodes, as the Kubernetes job starts them: each has its own mount of one folder, with NFS's kind of cache."""
    needs_fuse("bindfs")
    shared, place, port = tmp_path / "server", tmp_path / "shared", servers.free_port()
    shared.mkdir(), place.mkdir()
    mounts = [["bindfs", "-f", "-o", "negative_timeout=3", shared, tmp_path / str(rank)] for rank in range(2)]
    dying = "import os, sys; from mcore_bridge.transfer.stream import Stream; Stream.finish = lambda _: os._exit(137); "
    (tmp_path / "dying.py").write_text(f"{dying}from mcore_bridge.cli.main import main; main(sys.argv[4:])")
    with servers.mounted(mounts[0], tmp_path / "0"), servers.mounted(mounts[1], tmp_path / "1"):
        nodes = []
        for rank in range(2):
            variables = f"RANK={rank}", "WORLD_SIZE=2", "LOCAL_RANK=0", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}"
            own_mount = (
                "unshare",
                "-m",
                "sh",
                "-c",
                'mount --bind "$0" "$1" && shift && exec "$@"',
                tmp_path / str(rank),
            )
            before = [*own_mount, place, "env", *variables, "MCORE_BRIDGE_DETAILED_EXIT=1"]
            before += [sys.executable, tmp_path / "dying.py"] * (killed and rank)
            nodes.append(start("convert", tiny("llama"), place / "out", "--to_hf", before=before))
        codes = [node.wait(240) for node in nodes]
    assert codes == ([4, 137] if killed else [0, 0]), [node.stdout.read() for node in nodes]
    if not killed:
        assert_same_bits(shared / "out", tiny("llama"))

"""The command line on real ranks."""

import io
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch.distributed as dist

from mcore_bridge import ExportArguments, export
from mcore_bridge.cli.main import main
from mcore_bridge.formats.torch_dist import folders
from mcore_bridge.transfer import file_writer
from tests.support.models import assert_same_bits


def command(words, code=0, saying=""):
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        assert main([str(word) for word in words]) == code, printed.getvalue()
    assert saying in printed.getvalue() if dist.get_rank() == 0 else not printed.getvalue(), printed.getvalue()


def converts_there_and_back(source, out, there, back):
    command(["convert", source, f"{out}/there", *there], saying="Wrote")
    command(["convert", f"{out}/there", f"{out}/back", *back], saying="Wrote")
    assert_same_bits(Path(out, "back"), Path(source))


def shares_are_even(source, out):
    written, write = [], file_writer._write_values
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_writer, "_write_values", lambda *args: (written.append(args[1]), write(*args)))
        total = export(ExportArguments(model=source, output_dir=out)).bytes
    share = sum(2 * values.elements for values in written)
    assert share == pytest.approx(total / dist.get_world_size(), rel=0.05)


def fails_on_one_rank(source, out):
    def broken(*_):
        raise OSError("rank 1 lost its disk")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(file_writer, "_write_values", broken)
        command(["convert", source, out], 2, "error: rank 1 lost its disk")
    assert not Path(out).exists()
    command(["convert", source, out], 0, "already there")


def ranks_that_read_two_saves(source, out):
    """The tracker moves on between the ranks' looks at it."""
    if dist.get_rank() == 0:
        shutil.copytree(f"{source}/iter_0000001", f"{source}/iter_0000002")
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folders, "read_pointer", lambda _: str(1 + dist.get_rank()))
        command(["convert", source, out], 2, "did not find the same source")
    assert not Path(out).exists()

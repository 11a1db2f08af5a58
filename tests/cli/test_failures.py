"""Failures are plain: exit code 1 means only that a check found a difference."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from mcore_bridge.conversion import run
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer import memory
from tests.support.faults import once_after
from tests.support.models import read_tensors
from tests.support.torchrun import torchrun
from tests.support.zero import write_zero


class NoException(BaseException):
    """As torch's CheckpointException and a Rust panic are."""


@pytest.mark.parametrize(
    ("error", "saying"),
    [
        (KeyError("x"), "KeyError: 'x'"),
        (MemoryError(), "memory ran out"),
        (NoException("one\ntwo"), "NoException: one"),
    ],
)
def test_a_crash_is_one_line_and_exit_code_3(cli, tiny, tmp_path, monkeypatch, error, saying):
    def crash(*_):
        raise error

    monkeypatch.setattr(run, "make_plan", crash)
    outcome = cli("convert", tiny("llama"), tmp_path / "out", "--json")
    assert outcome.code == 3 and saying in outcome.err and outcome.err.count("\n") == 1
    assert not outcome.json["ok"] and saying in outcome.json["error"]
    monkeypatch.setenv("MCORE_BRIDGE_VERBOSE", "1")
    assert "in crash" in cli("convert", tiny("llama"), tmp_path / "out").err


def test_impossible_threads_are_bad_usage(cli, tiny):
    cli.refuses("verify", tiny("llama"), tiny("llama"), "--threads", -1, saying="at least 1")


def in_a_shell(words, redirection):
    command = f"{shlex.join([sys.executable, '-m', 'mcore_bridge', *map(str, words)])} {redirection}"
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, timeout=120)


def test_closed_and_full_streams_stop_no_job(cli, tiny, tmp_path):
    model, output = tiny("llama"), tmp_path / "out"
    assert in_a_shell(["convert", model, output], "<&- >&- 2>&-").returncode == 0
    assert in_a_shell(["verify", model, output], ">/dev/full 2>&1").returncode == 0
    assert in_a_shell(["verify", tiny("qwen3"), output], ">/dev/full 2>&1").returncode == 1
    lost = in_a_shell(["inspect", model], ">/dev/full")
    assert lost.returncode == 2 and lost.stderr.count("\n") == 1 and "could not be printed" in lost.stderr


def test_a_dry_run_fails_where_the_real_run_would(cli, tiny, small_disk):
    (small_disk / "ballast").write_bytes(bytes((8 << 20) - 50_000))
    for flags in (["--dry_run"], [], ["--via", "model", "--dry_run"]):
        cli.refuses("convert", tiny("llama"), small_disk / "out", *flags, saying="more bytes")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    for flags in (["--dry_run"], []):
        cli.refuses("convert", tiny("llama"), small_disk / "out", *flags, saying="read-only file system")


def test_the_budget_counts_the_peak_of_planning(cli, tiny, tmp_path, monkeypatch):
    words, peak = ("convert", tiny("llama"), tmp_path / "out", "--dry_run", "--json"), memory.peak_bytes()
    budget = memory.used_bytes() + (80 << 20)
    once_after(monkeypatch, run, "make_plan", lambda: np.ones(peak - memory.used_bytes() + (150 << 20), np.uint8))
    refusal = cli.refuses(*words, "--max_memory", budget, saying="to plan").err
    assert parse_size(refusal.partition("needs ")[2].partition(" to")[0], "") > peak + (140 << 20)
    assert cli.ok(*words, "--max_memory", budget).json["memory_bytes"] <= budget  # That peak was another job's.


@pytest.mark.parametrize("name", ["a\u3000b", "it's\ta \\n $HOME", "caf\udce9", "模型 'x'"])
def test_the_printed_flags_name_the_real_folder(cli, tiny, tmp_path, name):
    flags = cli.ok("convert", tiny("llama"), tmp_path / name).out.rpartition("restores only some):\n")[2]
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {flags}"], capture_output=True, check=True).stdout.split(
        b"\0"
    )
    assert words[words.index(b"--load") + 1] == bytes(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "utf-16-le"])
def test_deepspeeds_pointer_as_windows_saves_it(cli, tiny, tmp_path, encoding):
    write_zero(tmp_path / "run/global_step3", 2, 2, [{k: v.float() for k, v in read_tensors(tiny("llama")).items()}])
    (tmp_path / "run/latest").write_bytes("global_step3\r\n".encode(encoding))
    cli.ok("verify", tmp_path / "run", tiny("llama"))


@pytest.mark.slow
def test_a_lost_rank_is_one_line_and_exit_code_3(tiny, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, sys
from mcore_bridge.cli.main import main
from mcore_bridge.conversion import run
if os.environ["RANK"] == "1":
    run.make_plan = lambda *_: os._exit(0)  # so that torchrun leaves the other to notice
print(main(["convert", {json.dumps(str(tiny("llama")))}, {json.dumps(str(tmp_path / "out"))}]))
""")
    done = torchrun(2, tmp_path / "script.py", timeout=120)
    assert done.stdout == "3\n" and "Another rank has ended" in done.stderr and "Traceback" not in done.stderr

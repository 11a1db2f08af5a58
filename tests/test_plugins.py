"""The suite's own plugins, where a fault would let a run pass that should not."""

import os
import subprocess
import sys

import pytest

from tests.support.cases import Case, out
from tests.support.gpus import selects_only_gpu_tests
from tests.support.launches import Pool
from tests.support.torchrun import ROOT, torchrun


def test_the_gpus_show_to_any_selection_of_gpu_tests_alone():
    only = ["gpu", "gpu and not slow", "oracle and (gpu)", "not (not gpu or slow)"]
    others = ["", "slow", "not gpu", "gpu or slow", "not (gpu or slow)", "not slow and not real_models"]
    assert list(filter(selects_only_gpu_tests, only + others)) == only


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_skip_that_is_not_listed_fails_the_run(tmp_path, workers):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.skip('no library', allow_module_level=True)")
    (tmp_path / "test_one.py").write_text("import pytest\ndef test_a(): pytest.skip('no disk')\ndef test_b(): pass")
    skips = ["test_module.py: no library", "test_one.py::test_a: no disk"]

    def run(*allowed):
        (tmp_path / "allowed").write_text("\n".join(allowed))
        flags = "-p", "xdist", "-p", "tests.support.skips", f"-n{workers}", "--allowed-skips=allowed"
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        return done.returncode, [skip for skip in skips if skip in done.stdout]

    assert run("test_module.py: *", "*: no disk") == (0, [])
    assert run("test_one.py::test_a: no GPU") == (1, skips)


def test_a_quick_test_may_not_launch():
    with pytest.raises(AssertionError, match=r"needs @pytest\.mark\.slow"):
        torchrun(1, "--help")


@pytest.mark.slow
def test_cases_share_a_launch_and_fail_alone(tmp_path_factory):
    first, fails, unprepared, third, fourth = cases = [
        Case("case", "pool.note_the_process", 2, out=out, failing_rank=rank)
        for rank in (None, 1, lambda _: 1 / 0, None, None)
    ]
    launched = Pool(cases, tmp_path_factory, tiny=None, reference=None)
    processes = [launched(case).with_suffix(".0").read_text() for case in (first, third, fourth)]
    assert processes[0] != processes[1] == processes[2]
    for case, saying in ((fails, r"(?s)On rank 1.*as planned"), (unprepared, "ZeroDivisionError")):
        with pytest.raises(pytest.fail.Exception, match=saying):
            launched(case)

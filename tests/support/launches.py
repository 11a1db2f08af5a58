"""A plugin that runs the selected tests' cases, in one launch for each number of ranks.

A rank's imports cost ten times what a case does. A test has its `Case` as a parameter, or names it in
`@pytest.mark.launches(case, ...)`, and calls `launched(case)`.
"""

import json
import os
import traceback

import pytest

from tests.support.cases import Case, Stage, out
from tests.support.torchrun import torchrun

# Importing these workers changes torch or Megatron for the whole process, so each has a launch of its own.
UNSHARED = ("deepspeed_runs", "carrying_zero", "megatron_lm")
# The tests' tolerances are those of true float32, and Megatron's tensor parallelism asks for one connection.
FOR_A_GPU = {"NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def cases_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = [case for mark in item.iter_markers("launches") for case in mark.args]
    return [*named, *(value for value in parameters if isinstance(value, Case))]


def pytest_configure(config):
    """The GPU tests also run without the two plugins that these marks are for."""
    for mark in ("timeout(seconds): see pytest-timeout", "xdist_group(name): see pytest-xdist"):
        config.addinivalue_line("markers", mark)


def pytest_make_parametrize_id(val):
    return val.name if isinstance(val, Case) else None


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if cases := cases_of(item):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("launches"))  # Two workers would each launch everything.
            item.add_marker(pytest.mark.timeout(0))  # The first test waits for all cases, which have their own limit.
            if any(case.exhaustive for case in cases):
                item.add_marker(pytest.mark.exhaustive)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Lets `torchrun` refuse a test of the quick run."""
    os.environ.pop("QUICK_TEST", None)
    if not (item.get_closest_marker("slow") or item.get_closest_marker("real_models")):
        os.environ["QUICK_TEST"] = "1"


def launch_of(case):
    worker = case.function.partition(".")[0]
    return case.ranks, worker if worker in UNSHARED else None


class Pool:
    """Runs a case, together with all of `wanted` that can share its launch, when it is first asked for."""

    def __init__(self, wanted, folders, tiny, reference):
        self._stages = {case: Stage(folders.mktemp("case"), tiny, reference) for case in dict.fromkeys(wanted)}
        self._folders = folders
        self._failures = {}  # None for a case that passed

    def __call__(self, case):
        """Fails unless every rank ran the case to its end. Returns its `out`."""
        assert case in self._stages, f"Make {case.name} a parameter, or name it in @pytest.mark.launches."
        if case not in self._failures:
            calls = self._prepare([other for other in self._stages if launch_of(other) == launch_of(case)])
            while calls:
                self._launch(case.ranks, calls)
                calls = {other: call for other, call in calls.items() if other not in self._failures}
        if failure := self._failures[case]:
            pytest.fail(f"{case.name} did not pass.\n{failure}", pytrace=False)
        return out(self._stages[case])

    def _prepare(self, cases):
        calls = {}
        for case in cases:
            stage = self._stages[case]
            try:
                arguments = {key: value(stage) if callable(value) else value for key, value in case.arguments.items()}
                calls[case] = case.function, arguments, stage.folder
            except Exception:
                self._failures[case] = traceback.format_exc()
        return calls

    def _launch(self, ranks, calls):
        """Records the outcomes of the cases that ran. A failure may end the launch, and the rest then get another."""
        folder = self._folders.mktemp("launch")
        (folder / "calls.json").write_text(json.dumps(list(calls.values()), default=str))
        done = torchrun(ranks, "-m", "tests.workers.runner", folder, timeout=600 + 60 * len(calls), env=FOR_A_GPU)
        log = f"torchrun ended with {done.returncode}.\n{done.stderr[-6000:]}"
        if not (folder / "started").exists():  # Another launch would do no better.
            self._failures |= dict.fromkeys(calls, log)
            return
        ran = []
        for case, (_, _, own) in calls.items():
            failure = "\n".join(path.read_text() for path in sorted(own.glob("*.failed")))
            if not failure and len(list(own.glob("*.passed"))) < ranks:  # The launch ended here, or just before.
                if not any(self._failures.get(other) for other in ran[-1:]):
                    self._failures[case] = log
                return
            self._failures[case] = failure or None
            ran.append(case)


@pytest.fixture(scope="session")
def launched(request, tmp_path_factory, tiny, reference):
    """`launched(case)` fails unless the case passed on every rank, and returns its `out`."""
    running = (item for item in request.session.items if not any(m.args[0] for m in item.iter_markers("skipif")))
    return Pool([case for item in running for case in cases_of(item)], tmp_path_factory, tiny, reference)

"""A plugin that fails a run in which a test was skipped that `--allowed-skips` does not list."""

from fnmatch import fnmatchcase
from pathlib import Path

import pytest


def pytest_addoption(parser):
    meaning = "a file of glob patterns for 'TEST: REASON'; any other skip fails the run"
    parser.addoption("--allowed-skips", type=Path, metavar="FILE", help=meaning)


def pytest_configure(config):
    if config.option.allowed_skips and not hasattr(config, "workerinput"):  # xdist's workers send their reports on.
        config.pluginmanager.register(SkipCheck(config.option.allowed_skips))


class SkipCheck:
    def __init__(self, path):
        self._path, self._unlisted = path, set()
        self._patterns = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            skip = f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}"
            if not any(fnmatchcase(skip, pattern) for pattern in self._patterns):
                self._unlisted.add(skip)

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_sessionfinish(self, session):
        if self._unlisted and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._unlisted:
            terminalreporter.section(f"skipped, but not listed in {self._path}", red=True)
            terminalreporter.line("\n".join(sorted(self._unlisted)))

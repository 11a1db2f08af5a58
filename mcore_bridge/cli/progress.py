"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from mcore_bridge.formats.huggingface.hub import download_watcher
from mcore_bridge.sizes import format_size
from mcore_bridge.transfer.progress import Progress

_SECONDS_BETWEEN_LINES = 10


class _Shown(Progress, ABC):
    _label = ""
    _downloads = threading.Lock()

    @abstractmethod
    def resize(self, total_bytes: int) -> None: ...

    def downloaded(self, repo_id: str, nbytes: int, total_bytes: int) -> None:
        """Count bytes that have come from the hub."""
        with self._downloads:
            if self._label != (label := f"Downloading {repo_id.rpartition('/')[2]}"):
                self.begin(label, total_bytes)
            self.resize(total_bytes)
            self.advance(nbytes)


class _Lines(_Shown):
    """A line every few seconds, so that a short job is quiet and a long one never is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.begin("Starting")

    def begin(self, label: str, total_bytes: int | None = None) -> None:
        with self._lock:
            self._label, self._total, self._done, self._started = label, total_bytes, 0, time.monotonic()

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes

    def resize(self, total_bytes: int) -> None:
        self._total = total_bytes

    def line(self) -> str:
        with self._lock:
            seconds = time.monotonic() - self._started
            if not (self._total and self._done):
                return f"{self._label}: {seconds:.0f} s so far"
            rate = self._done / seconds
            return (
                f"{self._label}: {format_size(self._done)} of {format_size(self._total)}, "
                f"{format_size(rate)}/s, {max(self._total - self._done, 0) / rate:.0f} s left"
            )


@contextmanager
def show_progress() -> Iterator[Progress]:
    with _bar() if sys.stderr.isatty() else _log() as progress:
        watching = download_watcher.set(progress.downloaded)
        try:
            yield progress
        finally:
            download_watcher.reset(watching)


@contextmanager
def _log() -> Iterator[_Shown]:
    lines, over = _Lines(), threading.Event()

    def report() -> None:
        while not over.wait(_SECONDS_BETWEEN_LINES):
            print(lines.line(), file=sys.stderr, flush=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield lines
    finally:
        over.set()


@contextmanager
def _bar() -> Iterator[_Shown]:
    from rich import progress as rich  # A job that logs is spared the import.
    from rich.console import Console

    counting = (rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn())
    display = rich.Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    class Bar(_Shown):
        def begin(self, label: str, total_bytes: int | None = None) -> None:
            for task in display.task_ids:
                display.remove_task(task)
            waiting = (rich.TimeElapsedColumn(),)
            display.columns = (rich.SpinnerColumn(), "{task.description}", *(counting if total_bytes else waiting))
            self._label, self._task = label, display.add_task(label, total=total_bytes)

        def resize(self, total_bytes: int) -> None:
            display.update(self._task, total=total_bytes)

        def advance(self, nbytes: int) -> None:
            display.advance(self._task, nbytes)

    with display:
        yield Bar()

"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mcore_bridge.sizes import format_size
from mcore_bridge.transfer.progress import Progress

_SECONDS_BETWEEN_LINES = 10


class _Lines(Progress):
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

    def line(self) -> str:
        with self._lock:
            seconds = time.monotonic() - self._started
            if not (self._total and self._done):
                return f"{self._label}: {seconds:.0f} s so far"
            rate = self._done / seconds
            return (
                f"{self._label}: {format_size(self._done)} of {format_size(self._total)}, "
                f"{format_size(rate)}/s, {(self._total - self._done) / rate:.0f} s left"
            )


@contextmanager
def show_progress() -> Iterator[Progress]:
    with _bar() if sys.stderr.isatty() else _log() as progress:
        yield progress


@contextmanager
def _log() -> Iterator[Progress]:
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
def _bar() -> Iterator[Progress]:
    from rich import progress as rich  # A job that logs is spared the import.
    from rich.console import Console

    counting = (rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn())
    display = rich.Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    class Bar(Progress):
        def begin(self, label: str, total_bytes: int | None = None) -> None:
            for task in display.task_ids:
                display.remove_task(task)
            waiting = (rich.TimeElapsedColumn(),)
            display.columns = (rich.SpinnerColumn(), "{task.description}", *(counting if total_bytes else waiting))
            self._task = display.add_task(label, total=total_bytes)

        def advance(self, nbytes: int) -> None:
            display.advance(self._task, nbytes)

    with display:
        yield Bar()

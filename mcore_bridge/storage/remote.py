"""Files whose bytes come by requests, and how those are read as if they were on a disk."""

import io
import mmap
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_REQUESTS = 32  # under way at once, in one process
_SMALL_BYTES = 64 << 10  # A request for less takes as long.
_KEPT_BYTES = 24 << 20
_TEXTS, _TEXT_BYTES = (".json", ".txt", ".jinja", ".model", ".yaml", ".py"), 16 << 20
_BULK_BYTES, _AHEAD_BYTES = 1 << 20, 16 << 20
_HUGE_PAGE = 2 << 20
_thread = threading.local()


class Remote:
    """A path to such a file. A subclass has pathlib's `stat` and `suffix` too."""

    __slots__ = ()

    @property
    def version(self) -> str:
        """Tells this content from any other that the name may have. All reads are of this one."""
        raise NotImplementedError

    def fetch_into(self, start: int, buffer: memoryview) -> None:
        """One request, for a range that is inside the file and not empty."""
        raise NotImplementedError


def fresh_memory(size: int) -> memoryview:
    """Memory that goes back to the system when it is dropped. malloc would keep it, for each of many threads."""
    if size < _BULK_BYTES:
        return memoryview(bytearray(size))
    mapped = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapped)[:size]


def _fetched(path: Remote, start: int, stop: int) -> memoryview:
    path.fetch_into(start, buffer := fresh_memory(stop - start))
    return buffer


def is_remote(path: object) -> bool:
    return isinstance(path, Remote)


def open_remote(path: Any) -> io.BufferedReader:
    return io.BufferedReader(_Stream(path), 1)  # The extents that `read_remote` keeps are the buffer.


def read_remote(path: Any, start: int, stop: int) -> memoryview:
    """As much of a range as the file holds.

    Parsers read a few bytes at a time and come back to them, so a small read fetches more, and that is kept.
    """
    size = path.stat().st_size
    if start >= (stop := min(stop, size)):
        return memoryview(b"")
    file = str(path), path.version
    if (kept := _recent.find(file, start, stop)) is not None:
        return kept
    if path.suffix in _TEXTS and size <= _TEXT_BYTES:
        first, last = 0, size
    elif stop - start < _SMALL_BYTES:
        first = max(min(start, size - _SMALL_BYTES), 0)  # A zip archive is read backwards from its end.
        last = min(first + _SMALL_BYTES, size)
    else:
        return _fetched(path, start, stop)
    _recent.keep(file, first, data := _fetched(path, first, last))
    return data[start - first : stop - first]


def concurrently(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results of work that mostly waits for answers, in the items' order."""
    listed = list(items)
    if len(listed) < 2 or _is_waiter():
        return [work(item) for item in listed]
    futures = [_submit(work, item) for item in listed]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _is_waiter() -> bool:
    """A thread of the pool must not wait for the pool."""
    return getattr(_thread, "is_waiter", False)


def _submit(work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    return _pool(os.getpid()).submit(copy_context().run, work, *arguments)


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS, "mcore-bridge-request", lambda: setattr(_thread, "is_waiter", True))


class _Recent:
    """The extents that were last fetched for small reads, by the file and its version."""

    def __init__(self) -> None:
        self._extents: OrderedDict[tuple[object, int], memoryview] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def find(self, file: object, start: int, stop: int) -> memoryview | None:
        with self._lock:
            for (own, first), data in reversed(self._extents.items()):
                if first <= start and stop <= first + len(data) and own == file:
                    self._extents.move_to_end((own, first))
                    return data[start - first : stop - first]
        return None

    def keep(self, file: object, start: int, data: memoryview) -> None:
        with self._lock:
            self._bytes += _cost(data) if (file, start) not in self._extents else 0
            self._extents.setdefault((file, start), data)
            while self._bytes > _KEPT_BYTES:
                self._bytes -= _cost(self._extents.popitem(last=False)[1])


def _cost(data: memoryview) -> int:
    return max(len(data), _SMALL_BYTES)  # so that the list to search stays short


_recent = _Recent()


class _Stream(io.RawIOBase):
    """A remote file, opened. While it is read through in large blocks, the next ones are already asked for."""

    def __init__(self, path: Any) -> None:
        self._path, self._size = path, path.stat().st_size
        self._at, self._last_stop = 0, -1
        self._coming: deque[tuple[range, Future[memoryview]]] = deque()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("seek before the start of the file")
        self._at = at
        return at

    def readall(self) -> bytes:
        start, self._at = self._at, max(self._size, self._at)
        return bytes(read_remote(self._path, start, self._size))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        wanted = range(self._at, min(self._at + len(target), self._size))
        if self._coming and self._coming[0][0] != wanted:
            self._drop_coming()
        arrived = self._coming.popleft()[1] if self._coming else None
        if len(wanted) >= _BULK_BYTES and wanted.start == self._last_stop and not _is_waiter():
            self._ask_ahead(wanted)
        target[: len(wanted)] = arrived.result() if arrived else read_remote(self._path, wanted.start, wanted.stop)
        self._at = self._last_stop = self._at + len(wanted)
        return len(wanted)

    def _ask_ahead(self, wanted: range) -> None:
        start = self._coming[-1][0].stop if self._coming else wanted.stop
        for first in range(start, min(wanted.stop + _AHEAD_BYTES, self._size), len(wanted)):
            block = range(first, min(first + len(wanted), self._size))
            self._coming.append((block, _submit(read_remote, self._path, block.start, block.stop)))

    def _drop_coming(self) -> None:
        while self._coming:
            self._coming.pop()[1].cancel()

    def close(self) -> None:
        self._drop_coming()
        super().close()

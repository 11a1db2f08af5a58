"""Reads ranges of files, wherever they are: with few opens, and from afar with few and large requests."""

import os
import resource
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mounts import is_over_a_network, kinds_of_mount
from mcore_bridge.storage.remote import concurrently, fresh_memory, is_remote, read_remote

_OPEN_FILES = 128
# Reading through a gap of this size costs about as much as one more call does.
_CHEAP_GAP_BYTES, _CHEAP_FAR_GAP_BYTES = 32 << 10, 256 << 10
_REQUEST_BYTES = 8 << 20  # Neighbours are merged up to this size.


class Extent(NamedTuple):
    path: Path
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class _OnDisk:
    """An open file. It closes when its last user drops it, so a cache of them needs no lock."""

    cheap_gap = _CHEAP_GAP_BYTES

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, -1
        self._descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        return data + self.read(offset + len(data), size - len(data)) if 0 < len(data) < size else data

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Returns how many bytes there were."""
        done = 0
        try:
            while done < len(buffer) and (count := os.preadv(self._descriptor, [buffer[done:]], offset + done)):
                done += count
        except OSError as error:
            error.filename = str(self._path)
            raise
        return done


class _FromAfar:
    """A file on a network, of which this thread may have fetched some extents."""

    cheap_gap = _CHEAP_FAR_GAP_BYTES

    def __init__(self, path: Path, fetched: list[tuple[int, memoryview]]) -> None:
        self._path, self._fetched = path, fetched

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._view(offset, size))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = self._view(offset, len(buffer))
        np.frombuffer(buffer, np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)  # numpy releases the GIL.
        return len(data)

    def _view(self, offset: int, size: int) -> memoryview:
        if index := bisect_right(self._fetched, offset, key=itemgetter(0)):
            start, data = self._fetched[index - 1]
            if offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        if is_remote(self._path):
            return read_remote(self._path, offset, offset + size)
        return memoryview(_on_disk(self._path).read(offset, size))


OpenFile = _OnDisk | _FromAfar


class _Job:
    def __init__(self, files: Collection[Path]) -> None:
        self.on_disk = lru_cache(_most_open_files())(_OnDisk)
        self.thread = threading.local()
        self._files, self._far = files, (0, False)

    @property
    def reads_from_afar(self) -> bool:
        if self._far[0] != len(self._files):
            files, kind_of = list(self._files), kinds_of_mount()
            far = any(map(in_bucket, files))
            far = far or any(is_over_a_network(kind_of(folder)[0]) for folder in {file.parent for file in files})
            self._far = len(files), far
        return self._far[1]


def _most_open_files() -> int:
    """A quarter of the descriptors that the process has left."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 <= limit < 16 * _OPEN_FILES:
        return _OPEN_FILES
    return max(min(_OPEN_FILES, (limit - len(os.listdir("/dev/fd"))) // 4), 1)


_job: ContextVar[_Job | None] = ContextVar("reading", default=None)


@contextmanager
def reading_files(files: Collection[Path]) -> Iterator[None]:
    """Within the block, a bounded number of files stay open. `files` are the job's, and may grow meanwhile."""
    token = _job.set(job := _Job(files))
    try:
        yield
    finally:
        _job.reset(token)
        job.on_disk.cache_clear()


def kept_open() -> AbstractContextManager[None]:
    """For many reads of one file, whether or not they are a part of a job."""
    return nullcontext() if _job.get() else reading_files(())


def reads_from_afar() -> bool:
    """Whether some of the job's files are in a bucket or on a network's file system, where each request costs."""
    return bool((job := _job.get()) and job.reads_from_afar)


def _on_disk(path: Path) -> _OnDisk:
    return job.on_disk(path) if (job := _job.get()) else _OnDisk(path)


def opened(path: Path) -> OpenFile:
    job = _job.get()
    fetched = getattr(job.thread, "fetched", None) if job else None
    if fetched and path in fetched:
        return _FromAfar(path, fetched[path])
    return _FromAfar(path, []) if is_remote(path) else _on_disk(path)


def read_range(path: Path, start: int, size: int) -> bytes:
    """As much of a range as the file holds."""
    return opened(path).read(start, size)


def merged(extents: Iterable[Extent], spare: int) -> list[Extent]:
    """The same bytes in few extents, which read through small gaps of at most `spare` bytes in all."""
    by_file = defaultdict(list)
    for path, start, stop in extents:
        by_file[path].append((start, stop))
    result: list[Extent] = []
    for path, ranges in by_file.items():
        (first, last), *later = sorted(ranges)
        for start, stop in later:
            gap = start - last
            if gap < 0 or (gap <= min(_CHEAP_FAR_GAP_BYTES, spare) and stop - first <= _REQUEST_BYTES):
                last, spare = max(last, stop), spare - max(gap, 0)
            else:
                result.append(Extent(path, first, last))
                first, last = start, stop
        result.append(Extent(path, first, last))
    return result


def fetch(extent: Extent, buffer: memoryview) -> memoryview:
    """The start of the buffer, filled with as much of the extent as the file holds."""
    path: Any = extent.path
    if not is_remote(path):
        return buffer[: _on_disk(path).read_into(extent.start, buffer[: extent.size])]
    if data := buffer[: max(min(extent.stop, path.stat().st_size) - extent.start, 0)]:
        path.fetch_into(extent.start, data)
    return data


@contextmanager
def fetched_ahead(extents: Iterable[Extent]) -> Iterator[None]:
    """Fetch these all at once, and answer this thread's reads from them. Any other read still gets its bytes."""
    job = _job.get()
    assert job is not None, "only while files are kept open"
    wanted, held = merged(extents, _REQUEST_BYTES), defaultdict(list)
    *starts, total = accumulate((extent.size for extent in wanted), initial=0)
    memory = fresh_memory(total)
    found = concurrently(lambda job: fetch(job[0], memory[job[1] :]), zip(wanted, starts, strict=True))
    for extent, data in zip(wanted, found, strict=True):
        held[extent.path].append((extent.start, data))
    earlier, job.thread.fetched = getattr(job.thread, "fetched", None), held
    try:
        yield
    finally:
        job.thread.fetched = earlier

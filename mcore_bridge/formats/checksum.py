"""Checks a stored CRC-32 against the bytes as they are read anyway. torch never checks it."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import COPY_AGAIN
from mcore_bridge.mapping.store import BLOCK_BYTES

_MAX_RUNS = 1 << 16
_POOLED_RUNS = 64  # A rank passes on only its longest. What the others covered is read again.
_LOCK = threading.Lock()
_START, _STOP = itemgetter(0), itemgetter(1)
Run = tuple[int, int, int]  # start, stop and CRC of bytes that were seen


class Claim(NamedTuple):
    """A statement that a range of a file has this CRC-32."""

    path: Path
    start: int
    size: int
    crc: int
    origin: str
    by_manifest: bool = False  # Then the file may have been saved anew on purpose, so a mismatch is a warning.


class Checksum:
    """The CRC-32 of a range, put together from the parts that are read.

    The parts may come in any order, overlap, and come from any thread.
    """

    __slots__ = ("_runs", "claim")

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self._runs: list[Run] = []  # sorted, and apart

    @classmethod
    def pooled(cls, parts_by_rank: Iterable[Iterable[tuple[Claim, list[Run]]]]) -> "list[Checksum]":
        """One for each claim, which has seen what any rank has."""
        pool: dict[tuple[Path, int], Checksum] = {}
        for claim, runs in (part for parts in parts_by_rank for part in parts):
            checksum = pool.setdefault((claim.path, claim.start), cls(claim))
            for start, stop, crc in runs:
                if checksum._first_unseen(start, stop) == range(start, stop):
                    checksum._add(range(start, stop), crc)
        return list(pool.values())

    @property
    def _is_whole(self) -> bool:
        return any(stop - start == self.claim.size for start, stop, _ in self._runs[:1])

    def see(self, offset: int, data: memoryview) -> None:
        seen = _watcher.get()
        while True:
            with _LOCK:
                part = self._first_unseen(offset, offset + len(data))
                if seen and not self._is_whole:
                    seen.unfinished.add(self)
            if not part or len(self._runs) >= _MAX_RUNS:
                return
            crc = crc32(data[part.start - offset : part.stop - offset])
            with _LOCK:
                if self._first_unseen(part.start, part.stop) != part:  # Another thread was quicker.
                    continue
                start, stop, crc = self._add(part, crc)
            if stop - start == self.claim.size:
                self._judge(crc)
            if stop >= offset + len(data):
                return

    def read_the_rest(self) -> None:
        path, start, size = self.claim[:3]
        if self._is_whole:
            self._judge(self._runs[0][2])
        with path.open("rb") as file:
            while part := self._first_unseen(start, start + size)[:BLOCK_BYTES]:
                file.seek(part.start)
                self.see(part.start, memoryview(file.read(len(part)).ljust(len(part), b"\0")))

    def _judge(self, crc: int) -> None:
        claim, seen = self.claim, _watcher.get()
        if seen:
            seen.unfinished.discard(self)
        if crc != claim.crc and not claim.by_manifest:
            raise BridgeError(
                f"{claim.origin} is damaged: its bytes do not have the CRC-32 saved with them. {COPY_AGAIN}"
            )
        if crc != claim.crc and seen:
            seen.warnings.append(
                f"{claim.origin} does not have the CRC-32 in its folder's manifest. Unless it was saved anew since "
                "mcore-bridge wrote it, it is damaged, and so is what was made from it."
            )

    def _first_unseen(self, start: int, stop: int) -> range:
        runs = self._runs
        index = bisect_right(runs, start, key=_STOP)
        if index < len(runs) and runs[index][0] <= start:
            start = runs[index][1]
            index += 1
        return range(start, min(stop, runs[index][0]) if index < len(runs) else stop)

    def _add(self, part: range, crc: int) -> Run:
        """Returns the run that it has become a part of."""
        runs, start, stop = self._runs, part.start, part.stop
        first = last = bisect_left(runs, start, key=_START)
        if first and runs[first - 1][1] == start:
            first -= 1
            start, crc = runs[first][0], crc32_combine(runs[first][2], crc, len(part))
        if last < len(runs) and runs[last][0] == stop:
            stop, crc = runs[last][1], crc32_combine(crc, runs[last][2], runs[last][1] - stop)
            last += 1
        runs[first:last] = [(start, stop, crc)]
        return start, stop, crc


class Seen:
    """The checksums of which a job has read some bytes and not all, for it to finish at its end."""

    def __init__(self) -> None:
        self.unfinished: set[Checksum] = set()
        self.warnings: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def parts(self) -> list[tuple[Claim, list[Run]]]:
        return [
            (checksum.claim, sorted(checksum._runs, key=lambda run: run[0] - run[1])[:_POOLED_RUNS])
            for checksum in self.unfinished
        ]


_watcher: ContextVar[Seen | None] = ContextVar("seen", default=None)

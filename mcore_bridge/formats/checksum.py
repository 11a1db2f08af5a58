"""Checks a stored CRC-32 against the bytes as they are read anyway. torch never checks it."""

import threading
from bisect import bisect_left, bisect_right
from operator import itemgetter

from zlib_ng.zlib_ng import crc32, crc32_combine

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import COPY_AGAIN

_MAX_RUNS = 1 << 16
_LOCK = threading.Lock()
_START, _STOP = itemgetter(0), itemgetter(1)


class Checksum:
    """The parts may come in any order, overlap, and come from any thread. Bytes never all read go unchecked."""

    __slots__ = ("_end", "_expected", "_origin", "_runs", "_start")

    def __init__(self, expected: int, start: int, size: int, origin: str) -> None:
        self._expected, self._origin = expected, origin
        self._start, self._end = start, start + size
        self._runs: list[tuple[int, int, int]] = []  # start, stop and CRC of what was seen: sorted, and apart

    def see(self, offset: int, data: memoryview) -> None:
        while True:
            with _LOCK:
                part = self._first_unseen(offset, offset + len(data))
            if not part or len(self._runs) >= _MAX_RUNS:
                return
            crc = crc32(data[part.start - offset : part.stop - offset])
            with _LOCK:
                if self._first_unseen(part.start, part.stop) != part:  # Another thread was quicker.
                    continue
                start, stop, crc = self._add(part, crc)
            if (start, stop) == (self._start, self._end) and crc != self._expected:
                raise BridgeError(
                    f"{self._origin} is damaged: its bytes do not have the CRC-32 saved with them. {COPY_AGAIN}"
                )
            if stop >= offset + len(data):
                return

    def _first_unseen(self, start: int, stop: int) -> range:
        runs = self._runs
        index = bisect_right(runs, start, key=_STOP)
        if index < len(runs) and runs[index][0] <= start:
            start = runs[index][1]
            index += 1
        return range(start, min(stop, runs[index][0]) if index < len(runs) else stop)

    def _add(self, part: range, crc: int) -> tuple[int, int, int]:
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

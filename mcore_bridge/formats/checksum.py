"""Checks a stored CRC-32 against the bytes as they are read anyway. torch never checks it."""

import threading

from zlib_ng.zlib_ng import crc32, crc32_combine

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import COPY_AGAIN

_MAX_WAITING_PARTS = 4096
_LOCK = threading.Lock()


class Checksum:
    """The parts may come in any order and from any thread. Bytes that are never all read go unchecked."""

    __slots__ = ("_crc", "_end", "_expected", "_origin", "_position", "_waiting")

    def __init__(self, expected: int, start: int, size: int, origin: str) -> None:
        self._expected, self._origin = expected, origin
        self._position, self._end, self._crc = start, start + size, 0
        self._waiting: dict[int, tuple[int, int]] = {}

    def see(self, offset: int, data: memoryview) -> None:
        start = max(offset, self._position)
        data = data[start - offset :]
        if not data.nbytes or (start > self._position and len(self._waiting) >= _MAX_WAITING_PARTS):
            return
        part = data.nbytes, crc32(data)
        with _LOCK:
            self._waiting[start] = part
            while self._position in self._waiting:
                size, crc = self._waiting.pop(self._position)
                self._crc = crc32_combine(self._crc, crc, size)
                self._position += size
            damaged = self._position == self._end and self._crc != self._expected
        if damaged:
            raise BridgeError(
                f"{self._origin} is damaged: its bytes do not have the CRC-32 saved with them. {COPY_AGAIN}"
            )

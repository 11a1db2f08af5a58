"""Writes one segment of a file, past the page cache where the file system allows it.

That saves a copy of every byte, keeps the disk busy from the start, and does not push all
else out of memory for a terabyte that nobody will read here.
"""

import errno
import os
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from mcore_bridge.formats.output import ALIGNMENT
from mcore_bridge.mapping.store import BLOCK_BYTES
from mcore_bridge.transfer.progress import Progress

BUFFER_BYTES = BLOCK_BYTES + 2 * ALIGNMENT
_HUGE_PAGE = 2 << 20


def new_buffer() -> np.ndarray:
    """A buffer on huge pages, which the kernel pins for a direct write at a fraction of the cost."""
    memory = np.empty(BUFFER_BYTES + _HUGE_PAGE, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:BUFFER_BYTES]


class Stream:
    """Writes a stretch of a file through a buffer.

    Every write is aligned, so the last may run past the file's end. The caller cuts that off.
    """

    def __init__(self, path: Path, offset: int, buffer: np.ndarray, progress: Progress) -> None:
        self._path, self._offset, self._buffer, self._progress = path, offset, buffer, progress
        self._filled = self._crc = 0
        self._direct = 0 if os.environ.get("MCORE_BRIDGE_BUFFERED") else getattr(os, "O_DIRECT", 0)
        self._descriptor: int | None = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def reserve(self, size: int) -> np.ndarray:
        """Room for the next `size` bytes, at most a block. The caller fills it before the next call."""
        if self._filled + size > BUFFER_BYTES:
            whole = self._filled - self._filled % ALIGNMENT
            self._flush(whole, whole)
            self._filled -= whole
            self._buffer[: self._filled] = self._buffer[whole : whole + self._filled]
        self._filled += size
        return self._buffer[self._filled - size : self._filled]

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), BLOCK_BYTES):
            part = np.frombuffer(data, np.uint8)[start : start + BLOCK_BYTES]
            self.reserve(len(part))[:] = part

    def finish(self) -> int:
        """Returns the CRC-32 of the segment."""
        padded = self._filled + -self._filled % ALIGNMENT
        self._buffer[self._filled : padded] = 0
        self._flush(self._filled, padded)
        return self._crc

    def _flush(self, size: int, padded: int) -> None:
        self._crc = crc32(self._buffer[:size], self._crc)
        try:
            self._write_all(self._buffer[:padded].data)
        except OSError as error:
            if not self._direct or error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            self._close()
            self._direct = 0
            self._write_all(self._buffer[:padded].data)
        self._offset += size
        self._progress.advance(size)

    def _write_all(self, data: memoryview) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | self._direct, 0o666)
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], self._offset + done)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

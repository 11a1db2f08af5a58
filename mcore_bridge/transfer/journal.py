"""The segments that a run has written, so that the next run can go on from there."""

import json
import os
from contextlib import suppress
from pathlib import Path


class Journal:
    """Each rank appends to a file of its own, and reads those of all earlier ranks."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / f"journal.{rank}"
        self.earlier: dict[tuple[str, int], int] = {}
        for path in folder.glob("journal.*"):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A kill may have cut the line short.
                    name, offset, crc = json.loads(line)
                    self.earlier[name, offset] = crc

    def record(self, name: str, offset: int, crc: int) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            os.write(descriptor, b"\n" + json.dumps([name, offset, crc]).encode())
        finally:
            os.close(descriptor)

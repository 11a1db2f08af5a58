"""Fills the staged files from a store."""

import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from mcore_bridge.formats.output import OutputFile, Unit
from mcore_bridge.mapping.boxes import shape_of, volume
from mcore_bridge.mapping.store import BLOCK_BYTES, Store
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.staging import Staging
from mcore_bridge.transfer.threads import run_all


class FileWriter:
    """Holds one block and one open file per thread, whatever the size of the model or of a tensor."""

    def __init__(self, staging: Staging, files: Sequence[OutputFile], progress: Progress, rank: int) -> None:
        self._staging, self._files, self._progress = staging, files, progress
        self._journal = staging.journal(rank)
        self._crcs: dict[tuple[str, int], int] = {}
        self._buffers = threading.local()
        self.resumed_bytes = 0

    def write(self, store: Store, threads: int | None) -> None:
        jobs = [(file, unit) for file in self._files for unit in file.units]
        kept: list[int] = []

        def work(job: tuple[OutputFile, Unit]) -> None:
            if self._keep_unit(*job):
                kept.append(job[1].nbytes)
            else:
                self.write_unit(*job, store)

        run_all(jobs, work, threads)
        self.resumed_bytes = sum(kept)

    def write_unit(self, file: OutputFile, unit: Unit, store: Store) -> None:
        info = store.tensors[unit.name]
        if not hasattr(self._buffers, "block"):
            self._buffers.block = np.empty(BLOCK_BYTES, np.uint8)
        crc, offset = 0, unit.offset
        with self._open(file) as descriptor:
            for box in info.blocks(unit.box):
                block = self._buffers.block[: volume(box) * info.dtype.itemsize]
                store.read_into(unit.name, box, block.view(info.dtype.carrier).reshape(shape_of(box)))
                crc = crc32(block, crc)
                _write_at(descriptor, block.data, offset)
                offset += block.nbytes
                self._progress.advance(block.nbytes)
            self._finish_unit(descriptor, file, unit, crc)
        self._journal.record(file.name, unit.offset, crc)

    def _keep_unit(self, file: OutputFile, unit: Unit) -> bool:
        """Whether an earlier run wrote it. The journal's word is not enough: the machine may have lost power."""
        crc = self._journal.earlier.get((file.name, unit.offset))
        path = self._staging.path_of(file.name)
        if crc is None or not path.exists() or crc_of(path, unit.offset, unit.nbytes) != crc:
            return False
        with self._open(file) as descriptor:
            self._finish_unit(descriptor, file, unit, crc)
        self._progress.advance(unit.nbytes)
        return True

    def _finish_unit(self, descriptor: int, file: OutputFile, unit: Unit, crc: int) -> None:
        self._crcs[file.name, unit.offset] = crc
        if unit.frame:
            before, after = unit.frame(crc)
            _write_at(descriptor, memoryview(before), unit.offset - len(before))
            _write_at(descriptor, memoryview(after), unit.offset + unit.nbytes)
        if hasattr(os, "posix_fadvise"):
            # Starts the write-back now, so that the disk works while we copy and not after.
            os.posix_fadvise(descriptor, unit.offset, unit.nbytes, os.POSIX_FADV_DONTNEED)

    def finish(self, threads: int | None) -> dict[str, int]:
        """Write the headers and the small files, and sync all. Returns each file's CRC-32."""
        crcs = {}

        def work(file: OutputFile) -> None:
            path = self._staging.path_of(file.name)
            if file.copy_of:
                shutil.copyfile(file.copy_of, path)
            with self._open(file) as descriptor:
                _write_at(descriptor, memoryview(file.header), 0)
                os.fsync(descriptor)
            crcs[file.name] = crc_of(path) if file.copy_of else self._combined_crc(file)

        run_all(self._files, work, threads)
        return crcs

    def _combined_crc(self, file: OutputFile) -> int:
        total = crc32(file.header)
        for unit in file.units:
            crc = self._crcs[file.name, unit.offset]
            before, after = unit.frame(crc) if unit.frame else (b"", b"")
            total = crc32(after, crc32_combine(crc32(before, total), crc, unit.nbytes))
        return total

    @contextmanager
    def _open(self, file: OutputFile) -> Iterator[int]:
        descriptor = os.open(self._staging.path_of(file.name), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data.nbytes:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def crc_of(path: Path, start: int = 0, length: int | None = None) -> int:
    """The CRC-32 of a file, or of as much of a range as the file holds."""
    left = path.stat().st_size if length is None else length
    crc, buffer = 0, memoryview(bytearray(min(left, BLOCK_BYTES)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            crc, left = crc32(buffer[:count], crc), left - count
    return crc

"""Fills the staged files from a store."""

import os
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby

from zlib_ng.zlib_ng import crc32, crc32_combine

from mcore_bridge.formats.manifest import Checksums
from mcore_bridge.formats.output import OutputFile, Segment, Values
from mcore_bridge.mapping.boxes import Box, shape_of, volume
from mcore_bridge.mapping.store import Store
from mcore_bridge.storage.mirror import copy_file
from mcore_bridge.storage.mounts import sync
from mcore_bridge.transfer.checksums import crc_of
from mcore_bridge.transfer.journal import Journal
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.read_ahead import blocks_in, fetched_in_turn, read_for_checksums
from mcore_bridge.transfer.sink import Sink
from mcore_bridge.transfer.stream import Stream, new_buffer
from mcore_bridge.transfer.threads import run_all


class FileWriter:
    """Fills one rank's files.

    Holds one buffer and one open file per thread, whatever the size of the model or of a tensor.
    """

    def __init__(
        self, staging: Sink, files: Sequence[OutputFile], progress: Progress, rank: int, rereads: bool = False
    ) -> None:
        self._staging, self._files, self._progress = staging, files, progress
        self._journal, self._rereads = Journal(staging.parts, rank), rereads
        self._crcs: dict[tuple[str, int], int] = {}
        self._kept: list[int] = []
        self._thread = threading.local()

    @property
    def resumed_bytes(self) -> int:
        return sum(self._kept)

    def write(self, store: Store, threads: int | None) -> None:
        def work(job: tuple[OutputFile, Segment]) -> None:
            if not self._keep(*job):
                self._write(*job, store)
            elif self._rereads:
                read_for_checksums(job[1], store)

        jobs = ((file, segment) for file in self._files for segment in file.segments)
        for _, together in groupby(jobs, lambda job: job[1].is_late):
            run_all(together, work, threads)

    def _keep(self, file: OutputFile, segment: Segment) -> bool:
        """Whether an earlier run wrote it. The journal's word is not enough: the machine may have lost power."""
        crc = self._journal.earlier.get((file.name, segment.offset))
        path = self._staging.path_of(file.name)
        if crc is None or not path.exists() or crc_of(path, segment.offset, segment.size) != crc:
            return False
        self._crcs[file.name, segment.offset] = crc
        self._kept.append(segment.size)
        self._progress.advance(segment.size)
        return True

    def _write(self, file: OutputFile, segment: Segment, store: Store) -> None:
        if not hasattr(self._thread, "buffer"):
            self._thread.buffer = new_buffer()
        blocks = iter(fetched_in_turn(blocks_in(segment, store), lambda block: [(store, *block)]))
        with Stream(self._staging.path_of(file.name), segment.offset, self._thread.buffer, self._progress) as stream:
            for piece in segment.pieces:
                if isinstance(piece, Values):
                    _write_values(stream, piece, store, blocks)
                else:
                    stream.write(piece if isinstance(piece, bytes) else bytes(piece.size))
            crc = stream.finish()
        next(blocks, None)  # which frees what was fetched
        self._crcs[file.name, segment.offset] = crc
        self._journal.record(file.name, segment.offset, crc)

    def finish(self, threads: int | None) -> Checksums:
        """Write the small files, and sync all."""
        checksums = {}

        def work(file: OutputFile) -> None:
            path = self._staging.path_of(file.name)
            if file.segments:
                os.truncate(path, file.size)
            elif file.copy_of:
                copy_file(file.copy_of, path)
            else:
                path.write_bytes(file.content)
            sync(path)
            checksums[file.name] = path.stat().st_size, self._combined_crc(file) if file.segments else crc_of(path)

        run_all(self._files, work, threads)
        return checksums

    def _combined_crc(self, file: OutputFile) -> int:
        crc = 0
        for segment in file.segments:
            crc = crc32_combine(crc, self._crcs[file.name, segment.offset], segment.size)
        return crc


def _write_values(stream: Stream, values: Values, store: Store, blocks: Iterator[tuple[str, Box]]) -> None:
    """Write the next of the segment's `blocks`, which make up these values."""
    info, crc, left = store.tensors[values.name], 0, values.elements
    while left:
        box = next(blocks)[1]
        left -= volume(box)
        block = stream.reserve(volume(box) * info.dtype.itemsize)
        store.read_into(values.name, box, block.view(info.dtype.carrier).reshape(shape_of(box)))
        if values.trailer:
            crc = crc32(block, crc)
    if values.trailer:
        stream.write(values.trailer(crc))

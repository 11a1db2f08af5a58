"""Fills files from their start to their end, with several threads that prepare what comes next."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from mcore_bridge.formats.manifest import Checksums
from mcore_bridge.formats.output import OutputFile, Values
from mcore_bridge.mapping.boxes import Box, shape_of, volume
from mcore_bridge.mapping.store import BLOCK_BYTES, Store
from mcore_bridge.storage.bucket import PART_BYTES, Bytes, Setback
from mcore_bridge.storage.remote import concurrently, fresh_memory
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.read_ahead import fetched_in_turn, read_for_checksums
from mcore_bridge.transfer.threads import default_threads, in_order, run_all

if TYPE_CHECKING:
    from mcore_bridge.transfer.whole_files import WholeFiles

LEAST_PARTS = 4  # under way at once, however few the threads
_VALUE_ALIGNMENT, _TRIES = 64, 4


class _Block(NamedTuple):
    """Given bytes, a box of some values, or without a box the trailer that follows them."""

    offset: int  # in the file
    size: int
    content: bytes | Values
    box: Box | None
    is_late: bool


_Batch = list[_Block]


class SequenceWriter:
    """Holds one batch of a few MiB for each thread, whatever the size of the model or of a tensor."""

    def __init__(self, sink: "WholeFiles", files: Sequence[OutputFile], progress: Progress, rereads: bool) -> None:
        self._sink, self._files, self._progress, self._rereads = sink, files, progress, rereads
        self._checksums: Checksums = {}
        self.resumed_bytes = 0

    def write(self, store: Store, threads: int | None) -> None:
        weights, threads = [file for file in self._files if file.segments], threads or default_threads(far=True)
        kept = self._sink.kept_crcs(weights)
        for file in (file for file in weights if file.name in kept):
            if self._rereads:
                run_all(file.segments, lambda segment: read_for_checksums(segment, store), threads)
            self._checksums[file.name] = file.size, kept[file.name]
            self.resumed_bytes += file.size
            self._progress.advance(file.size)
        pending = deque(file for file in weights if file.name not in kept)
        setbacks: Counter[str] = Counter()
        while pending:
            try:
                self._send_all(pending, store, threads)
            except Setback:  # An upload cannot repeat such a part, so its file starts again.
                setbacks[pending[0].name] += 1
                if not self._sink.resumes or setbacks[pending[0].name] == _TRIES:
                    raise

    def _send_all(self, pending: deque[OutputFile], store: Store, threads: int) -> None:
        """Take each file off the queue once it is whole."""
        batches = (batch for file in list(pending) for batch in _batches(_blocks(file, store)))
        ahead = in_order(batches, lambda batch: (batch, None if batch[-1].is_late else _filled(batch, store)), threads)
        filled = ((batch, _filled(batch, store) if buffer is None else buffer) for batch, buffer in ahead)
        with closing(ahead):
            while pending:
                self._send(pending[0], self._with_trailers(filled, pending[0].size), max(threads, LEAST_PARTS))
                pending.popleft()

    def _with_trailers(self, filled: Iterator[tuple[_Batch, np.ndarray]], size: int) -> Iterator[Bytes]:
        """One file's batches. A trailer needs the checksum of values that may lie in several."""
        done = crc = 0
        while done < size:
            batch, buffer = next(filled)
            for offset, length, content, box, _ in batch:
                if isinstance(content, Values) and content.trailer:
                    own = buffer[offset - done : offset - done + length]
                    if box is None:
                        own[:], crc = np.frombuffer(content.trailer(crc), np.uint8), 0
                    else:
                        crc = crc32(own, crc)
            done += len(buffer)
            yield buffer.data
            self._progress.advance(len(buffer))

    def _send(self, file: OutputFile, blocks: Iterable[Bytes], parallel: int = 1) -> None:
        def counted() -> Iterator[Bytes]:
            size = crc = 0
            for block in blocks:
                size, crc = size + len(block), crc32(block, crc)
                yield block
            self._checksums[file.name] = size, crc

        self._sink.write(file, counted(), lambda: self._checksums[file.name][1], parallel)

    def finish(self, threads: int | None) -> Checksums:
        small = [file for file in self._files if not file.segments]
        concurrently(lambda file: self._send(file, _content(file)), (f for f in small if f.size <= PART_BYTES))
        for file in (file for file in small if file.size > PART_BYTES):
            self._send(file, _content(file), LEAST_PARTS)
        return self._checksums


def _content(file: OutputFile) -> Iterator[Bytes]:
    if file.copy_of is None:
        yield file.content
        return
    with file.copy_of.open("rb") as source:
        yield from iter(lambda: source.read(min(BLOCK_BYTES, file.size + 1)), b"")


def _blocks(file: OutputFile, store: Store) -> Iterator[_Block]:
    offset = 0
    for piece, is_late in ((piece, segment.is_late) for segment in file.segments for piece in segment.pieces):
        parts: list[tuple[int, bytes | Values, Box | None]]
        if isinstance(piece, Values):
            info = store.tensors[piece.name]
            parts = [(volume(box) * info.dtype.itemsize, piece, box) for box in piece.blocks(info)]
            parts += [(len(piece.trailer(0)), piece, None)] if piece.trailer else []
        else:
            data = piece if isinstance(piece, bytes) else bytes(piece.size)
            parts = [(len(data), data, None)]
        for size, content, box in (part for part in parts if part[0]):
            yield _Block(offset, size, content, box, is_late)
            offset += size
    assert offset == file.size, "the pieces fill the file"


def _batches(blocks: Iterable[_Block]) -> Iterator[_Batch]:
    batch: _Batch = []
    for block in blocks:
        if batch and block.offset + block.size - batch[0].offset > PART_BYTES + BLOCK_BYTES // 4:
            yield batch
            batch = []
        batch.append(block)
    yield batch


def _filled(batch: _Batch, store: Store) -> np.ndarray:
    """The batch's bytes but for the trailers, in a buffer of their own, since the upload keeps it."""
    start, shift = batch[0].offset, batch[0].offset % _VALUE_ALIGNMENT
    buffer = np.frombuffer(fresh_memory(shift + batch[-1].offset + batch[-1].size - start), np.uint8)[shift:]
    reads = []
    for offset, size, content, box, _ in batch:
        own = buffer[offset - start : offset - start + size]
        if isinstance(content, bytes):
            own[:] = np.frombuffer(content, np.uint8)
        elif box is not None:
            reads.append((content.name, box, own.view(store.tensors[content.name].dtype.carrier)))
    for name, box, out in fetched_in_turn(reads, lambda read: [(store, *read[:2])]):
        store.read_into(name, box, out.reshape(shape_of(box)))
    return buffer

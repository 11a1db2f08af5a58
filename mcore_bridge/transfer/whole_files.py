"""The sink for buckets and their mounts, where a file is written once and in order, and no folder is renamed."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

from mcore_bridge.errors import StorageError, Unreachable, some_of
from mcore_bridge.formats.manifest import MANIFEST, listed_files
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.storage.bucket import Bytes
from mcore_bridge.storage.bucket_path import afresh, in_bucket
from mcore_bridge.storage.remote import concurrently
from mcore_bridge.transfer.medium import Medium
from mcore_bridge.transfer.moves import Moves, State, note_of, read_note
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.sequence_writer import SequenceWriter
from mcore_bridge.transfer.sink import BEGUN, LOCK, SEALED, Sink, Writer, digest


class WholeFiles(Sink):
    """In an empty place the files get their final names at once, and only the markers wait for the commit.

    `begun` then lists those names, so that a later run knows them for its own. Where other files must stay
    whole meanwhile, the new ones are hidden, and the commit moves them. Each file of weights has a receipt.
    """

    inside = True

    def __init__(self, medium: Medium) -> None:
        self.medium, self.output, self.folder = medium, medium.output, medium.folder
        self.apart = self.resumes = self._published = self._sealed = False
        self._waiting: dict[str, bytes | None] = {}  # the markers, and what is in them

    @property
    def _mark(self) -> str:
        return digest(str(self.job))

    def acquire(self, job: str) -> bool:
        self.medium.lock()
        folder = afresh(self.folder)
        if (moves := Moves.read(folder / SEALED)) is None:
            if (begun := read_note(folder / BEGUN)) is None or not self._is_complete(begun):
                return False
            # A kill came between the last marker and the seal.
            moves = Moves(begun["job"])
            self._note(self.folder / SEALED, moves.note)
        self.job = moves.job
        waiting = self._hidden(moves.coming)
        if completed := self._can_complete(moves, waiting):
            self._publish(moves, waiting)
        self._published = self._sealed = completed and self.job == job
        self.job = job if self._published else None
        return self._published

    def own_files(self) -> set[str]:
        output = afresh(self.output)
        folder = output / self.folder.name
        if (begun := read_note(folder / BEGUN)) is None or Moves.read(folder / SEALED):
            return set()
        if self._is_complete(begun):
            return set()
        if not self.medium.has_marks:
            return set(begun["names"])
        present = [name for name in begun["names"] if (output / name).is_file()]
        marked = concurrently(lambda name: self.medium.is_marked(output / name, digest(begun["job"])), present)
        return {name for name, is_ours in zip(present, marked, strict=True) if is_ours}

    def _is_complete(self, begun: dict[str, Any]) -> bool:
        """Whether the last of that job's files has arrived."""
        output, last = afresh(self.output), begun["names"][-1]
        checksum = listed_files(output).get(last) if (output / last).is_file() else None
        return checksum is not None and self.medium.is_whole(output / last, digest(begun["job"]), checksum)

    def rehearse(self, output: Output, apart: bool) -> None:
        if apart:
            self.medium.require_moves(output.all_files)

    def start(self, job: str, resume: bool, output: Output, apart: bool) -> None:
        self.rehearse(output, apart)
        folder = afresh(self.folder)
        begun = None if Moves.read(folder / SEALED) else read_note(folder / BEGUN)
        goes_on = bool(resume and begun and begun["job"] == job)
        self.job, self.apart, self.resumes, self._published, self._sealed = job, apart, resume, False, False
        self._waiting = dict.fromkeys(() if apart else (MANIFEST, *(file.name for file in output.markers)))
        if begun:
            own = self.own_files()
            weights = {file.name for file in output.files if file.segments and goes_on}
            self._delete_in_order([name for name in begun["names"] if name in own - weights])
        self._clear([*([self.parts] if resume else []), *([self.folder / BEGUN] if goes_on else [])])
        names = [MANIFEST, *(file.name for file in output.all_files)]
        if not apart and not (begun and goes_on and begun["names"] == names):
            self._note(self.folder / BEGUN, note_of({"job": job, "names": names}))

    def for_others(self) -> "WholeFiles":
        return copy(self)

    def writer(self, files: Sequence[OutputFile], progress: Progress, rank: int, rereads: bool = False) -> Writer:
        return SequenceWriter(self, files, progress, rereads)

    def kept_crcs(self, files: Sequence[OutputFile]) -> dict[str, int]:
        """The CRC-32 of each of these that an earlier run has finished."""
        parts = afresh(self.parts)
        receipts = {path.name for path in parts.glob("*.done")}

        def crc_if_whole(file: OutputFile) -> int | None:
            receipt = read_note(parts / _receipt(file.name)) if _receipt(file.name) in receipts else None
            checksum = receipt and (file.size, receipt["crc"])
            return (
                checksum[1] if checksum and self.medium.is_whole(self._place(file.name), self._mark, checksum) else None
            )

        crcs = concurrently(crc_if_whole, files)
        return {file.name: crc for file, crc in zip(files, crcs, strict=True) if crc is not None}

    def write(self, file: OutputFile, blocks: Iterator[Bytes], crc: Callable[[], int], parallel: int = 1) -> None:
        """Write one file. `crc` gives its checksum once the blocks have ended."""
        if file.name in self._waiting:
            self._waiting[file.name] = b"".join(blocks)
            return

        def with_receipt() -> Iterator[Bytes]:
            yield from blocks
            self.medium.require_lock()  # A run that has lost it must not put its bytes over those of the next.
            if file.segments:  # Before the file appears, so that no finished file lacks one.
                self._note(self.parts / _receipt(file.name), note_of({"crc": crc()}))

        self.medium.write(self._place(file.name), file.size, with_receipt(), self._mark, parallel)

    def _place(self, name: str) -> Path:
        return self.path_of(name) if self.apart else self.output / name

    def holds_work(self) -> bool:
        return self.job is not None

    def commit(self, files: Sequence[str], markers: Sequence[str], stale: Sequence[str]) -> None:
        coming = [*files, *markers]
        written = [name for name in coming if name not in self._waiting and self.medium.has_marks]
        found = concurrently(lambda name: self.medium.is_marked(self._place(name), self._mark), written)
        self.medium.require_lock()
        if lost := [name for name, is_there in zip(written, found, strict=True) if not is_there]:
            raise OSError(
                f"What was written for {self.output} has been deleted or replaced: {some_of(lost, 3)}. See that "
                "nothing else writes there, and run the command again."
            )
        for name in (name for name in coming if name in self._waiting):
            content = self._waiting[name]
            assert content is not None
            self.medium.require_lock()
            self.medium.write(self.output / name, len(content), iter([content]), self._mark)
        output = afresh(self.output)
        old = {name: _state(output / name) for name in (*coming, *stale) if self.apart}
        moves, self._sealed = Moves(str(self.job), files, markers, stale, old), True
        self._note(self.folder / SEALED, moves.note)
        self._publish(moves, coming if self.apart else [])
        self._published = True

    def _hidden(self, names: Sequence[str]) -> list[str]:
        parts = afresh(self.parts)
        return [name for name in names if (parts / self.path_of(name).name).exists()]

    def _can_complete(self, moves: Moves, waiting: Sequence[str]) -> bool:
        output = afresh(self.output)
        if moves.have_lost_a_file(waiting, output):
            return False
        changed = moves.changed_since(waiting, lambda name: _state(output / name))
        # A kill may have come between a copy and the deletion of its original.
        return all(self.medium.is_marked(output / name, self._mark) for name in changed)

    def _publish(self, moves: Moves, waiting: Sequence[str]) -> None:
        if not waiting:
            return
        files, markers = moves.files_and_markers(waiting)
        # The old markers go first, so that no reader ever finds a mixture. No other old file is deleted to make way: a
        # run that has stalled and lost its lock then finds nothing to move, and cannot harm what the next has written.
        try:
            for doomed in (markers, moves.stale):
                self.medium.require_lock()
                self._delete_in_order(doomed)
            concurrently(lambda name: self.medium.move(self.path_of(name), self.output / name), files)
            for name in markers:
                self.medium.move(self.path_of(name), self.output / name)
        except OSError as error:
            if not isinstance(error, Unreachable):
                self.medium.require_lock()
            raise (Unreachable if isinstance(error, Unreachable) else StorageError)(
                f"{error} The old files in {self.output} may be partly replaced by now. All new ones are stored, and "
                "the next job for that output puts them in place."
            ) from error

    def _delete_in_order(self, names: Sequence[str]) -> None:
        """Files of the output, the last one first."""
        self.medium.delete([self.output / name for name in reversed(names)])

    def _note(self, path: Path, data: bytes) -> None:
        self.medium.write(path, len(data), iter([data]), self._mark)

    def _clear(self, kept: Sequence[Path]) -> None:
        """Empty the hidden folder. `begun` goes before `sealed`, without which it would claim a finished output."""
        found = [path for path in afresh(self.folder).glob("*") if path not in kept and not path.name.startswith(LOCK)]
        files = [file for path in found for file in (path.rglob("*") if in_bucket(path) and path.is_dir() else [path])]
        for is_last in (False, True):
            self.medium.delete([file for file in files if (file.name == SEALED) == is_last])

    def remove(self) -> None:
        """Files on their way into place stay: the old may be gone."""
        try:
            if self.job is not None and self._published == self._sealed and self.medium.is_locked_by_us():
                if not self._published:
                    self._delete_in_order(sorted(self.own_files()))
                self._clear([self.folder / SEALED])
                self.medium.unlock([self.folder / SEALED])
        finally:
            self.release()

    def release(self) -> None:
        self.medium.unlock()


def _receipt(name: str) -> str:
    return f"{digest(name)}.done"


def _state(path: Path) -> State:
    if not path.is_file():
        return None
    remote = in_bucket(path)
    return [path.stat().st_size, remote.version if remote else path.stat().st_mtime_ns]

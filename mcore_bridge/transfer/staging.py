"""The hidden folder in which an output grows, and the renames that make it appear."""

import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mcore_bridge.errors import BridgeError, OutputBusy
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mounts import sync, try_lock, wait_until_visible
from mcore_bridge.transfer.file_writer import FileWriter
from mcore_bridge.transfer.moves import Moves, State
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.sink import LOCK, SEALED, Sink, is_being_written, places

_WHOLE = "whole"


def staged_bytes(output: Path) -> int:
    """The room that unfinished work takes, which the next run keeps or frees."""
    folders = () if in_bucket(output) else places(output)
    return sum(path.stat().st_blocks * 512 for folder in folders for path in folder.glob("*/*.part"))


class Staging(Sink):
    """The hidden folder for one output. It lies beside a new output, which then appears by one rename.

    Inside an output that exists, which may be a mount point. There the files move one by one,
    the markers last. Staged files have names that no loader looks for, in a folder named after
    their job: where locks fail, or a rank outlives its run, two jobs still never share a file.
    """

    def __init__(self, output: Path, inside: bool) -> None:
        self.output, self.inside = output, inside
        self.folder = places(output)[not inside]
        self._lock: int | None = None
        self._published = False

    def lock(self) -> None:
        if self._lock is None:
            if self.inside:
                self._take_over_from_beside()
            self._take_lock()

    def acquire(self, job: str) -> bool:
        self.lock()
        moves = Moves.read(self.folder / SEALED)
        if moves is None or not (self.inside or moves.job == job):
            return False
        self.job = moves.job
        waiting = [name for name in moves.coming if self.path_of(name).exists()]
        completed = not (moves.have_lost_a_file(waiting, self._target) or moves.changed_since(waiting, self._state))
        if completed:
            self._publish(moves, waiting)
        self._published = completed and self.job == job
        self.job = job if self._published else None
        return self._published

    def start(self, job: str, resume: bool = True, output: Output | None = None, apart: bool = True) -> None:
        self.job, self._published = job, False
        self._clear(keep=self.parts.name if resume else "")
        shutil.rmtree(self.parts / _WHOLE, ignore_errors=True)
        self.parts.mkdir(exist_ok=True)

    def for_others(self) -> "Staging":
        other = Staging(self.output, self.inside)
        other.job = self.job
        return other

    def join(self) -> None:
        wait_until_visible(self.parts)

    def writer(self, files: Sequence[OutputFile], progress: Progress, rank: int, rereads: bool = False) -> FileWriter:
        return FileWriter(self, files, progress, rank, rereads)

    def holds_work(self) -> bool:
        return bool(staged_bytes(self.output))

    def _take_over_from_beside(self) -> None:
        """Bring in what a run left when the output did not exist yet."""
        earlier = Staging(self.output, inside=False)
        if not earlier.folder.exists():
            return
        earlier._take_lock()
        try:
            if any(earlier.folder.glob("*/*.part")) or any(earlier.folder.glob(f"*/{_WHOLE}")):
                (earlier.folder / SEALED).unlink(missing_ok=True)  # Someone else has made the output.
            earlier.folder.rename(self.folder)
        except OSError:  # The output may be another file system, or have a staging folder.
            earlier._discard()
        finally:
            earlier.release()

    def _state(self, name: str) -> State:
        path = self._target / name
        return [(status := path.lstat()).st_size, status.st_mtime_ns] if os.path.lexists(path) else None

    def _take_lock(self) -> None:
        if self.folder.is_symlink():
            raise BridgeError(f"{self.folder} is a link, and the name is kept for unfinished work. Remove it.")
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / LOCK
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            taken = try_lock(lock) and os.path.samestat(os.fstat(lock), path.stat())
        except OSError:  # Its holder has just removed it.
            taken = False
        if not taken:
            os.close(lock)
            raise is_being_written(self.output)
        self._lock = lock

    def commit(self, files: Sequence[str], markers: Sequence[str], stale: Sequence[str]) -> None:
        old = {name: self._state(name) for name in (*files, *markers, *stale)}
        moves, draft = Moves(str(self.job), files, markers, stale, old), self.parts / SEALED
        draft.write_bytes(moves.note)
        sync(draft)
        sync(self.parts)
        for name in moves.coming:
            self.path_of(name).stat()  # Raises before anything old is touched, if a file has gone.
        draft.replace(self.folder / SEALED)
        sync(self.folder)
        self._publish(moves, moves.coming)
        self._published = True

    @property
    def _target(self) -> Path:
        return self.output if self.inside else self.parts / _WHOLE

    def _publish(self, moves: Moves, waiting: Sequence[str]) -> None:
        target = self._target
        files, markers = moves.files_and_markers(waiting)
        if waiting:
            # The old markers go first, so that no reader ever finds a mixture.
            self._set_aside([*reversed(markers), *moves.stale, *files])
        for folder in sorted({parent for name in moves.stale for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (target / folder).rmdir()
        for names in (files, markers):
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                self.path_of(name).replace(target / name)
            for folder in {(target / name).parent for name in names}:
                sync(folder)
        if not self.inside:
            target.rename(self.output)
            sync(self.output.parent)
        for old in self.parts.glob("*.old"):
            old.unlink()

    def _set_aside(self, names: Sequence[str]) -> None:
        """All of the old files or none: that one is immutable, mounted or another user's shows only now."""
        moved = []
        try:
            for path in (self._target / name for name in names):
                if os.path.lexists(path):
                    moved.append((path.rename(self.parts / f"{uuid.uuid4().hex}.old"), path))
        except OSError as error:
            for aside, path in reversed(moved):
                aside.rename(path)
            (self.folder / SEALED).unlink()
            raise type(error)(
                f"{error.filename} cannot be replaced ({error.strerror}), so {self.output} was left as it was."
            ) from error

    def _clear(self, keep: str) -> None:
        doomed = [path for path in self.folder.iterdir() if path.name not in (LOCK, keep)]
        # Renamed first: where locks fail, another run then loses all its files at once, and cannot add to them.
        for path in [self._renamed(path) for path in doomed]:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _renamed(self, path: Path) -> Path:
        with suppress(OSError):  # Not every mount can.
            return path.rename(self.folder / f"{uuid.uuid4().hex}.gone")
        return path

    def abandon(self) -> bool:
        """Remove whatever an earlier run has left, unless that one still lives or has finished its files."""
        with suppress(OutputBusy):
            self._take_lock()
            if not (self.folder / SEALED).exists():
                self._discard()
                return True
        self.release()
        return False

    def leave(self) -> None:
        """Give the lock up, and remove the folder if that was all that it held."""
        (self.folder / LOCK).unlink(missing_ok=True)
        self.release()  # NFS keeps a deleted file, and so its folder, for as long as it is open.
        with suppress(OSError):  # The next run may be in it already.
            self.folder.rmdir()

    def remove(self) -> None:
        """Remove the staging folder.

        Does nothing unless this process holds the lock, and all that is staged is its own and spent.

        Files on their way into place stay: the old may be gone.
        """
        if self._lock is not None and (self._published or not (self.folder / SEALED).exists()):
            others = {path.name for path in self.folder.glob("*/") if not path.suffix} - {self.parts.name}
            if not others:
                self._discard()
        self.release()

    def _discard(self) -> None:
        self._clear(keep=SEALED)
        (self.folder / SEALED).unlink(missing_ok=True)
        self.leave()

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

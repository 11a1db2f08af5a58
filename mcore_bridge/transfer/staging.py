"""The hidden folder in which an output grows, and the renames that make it appear."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.transfer.journal import Journal

STAGING = ".mcore-bridge-partial"
_NAME_BYTES = 255  # the longest name on Linux's file systems
_LOCK, _SEALED, _WHOLE = "lock", "sealed", "whole"
# What a commit is to do: its `job`, the `files` and `markers` that come, the `stale` files that go, and the
# size and time of each `old` file that it may replace or remove.
Moves = dict[str, Any]


def _places(output: Path) -> tuple[Path, Path]:
    """The two places that a staging folder can have: inside the output, and beside it."""
    fits = len(os.fsencode(f".{output.name}{STAGING}")) <= _NAME_BYTES
    return output / STAGING, output.parent / f".{output.name if fits else _digest(output.name)}{STAGING}"


def is_sealed(output: Path) -> bool:
    """Whether a run had written all its files, and ended before it was done with them."""
    return sealed_job(output) is not None


def sealed_job(output: Path) -> str | None:
    return next((moves["job"] for folder in _places(output) if (moves := _sealed_moves(folder))), None)


def _sealed_moves(folder: Path) -> Moves | None:
    return json.loads((folder / _SEALED).read_bytes()) if (folder / _SEALED).exists() else None


def staged_bytes(output: Path) -> int:
    """The room that unfinished work takes, which the next run keeps or frees."""
    return sum(path.stat().st_blocks * 512 for folder in _places(output) for path in folder.glob("*/*.part"))


class Staging:
    """The hidden folder for one output. It lies beside a new output, which then appears by one rename.

    Inside an output that exists, which may be a mount point. There the files move one by one,
    the markers last. Staged files have names that no loader looks for, in a folder named after
    their job: where locks fail, or a rank outlives its run, two jobs still never share a file.
    """

    def __init__(self, output: Path, inside: bool) -> None:
        self.output, self.inside = output, inside
        self.folder = _places(output)[not inside]
        self._lock: int | None = None
        self._job: str | None = None
        self._published = False

    @property
    def _parts(self) -> Path:
        return self.folder / _digest(str(self._job))

    def path_of(self, name: str) -> Path:
        return self._parts / f"{_digest(name)}.part"

    def journal(self, rank: int) -> Journal:
        return Journal(self._parts, rank)

    def acquire(self, job: str) -> bool:
        """Lock the output, and complete the moves of a run that was killed in them.

        Returns whether they were those of `job`, whose files have then all been put in place.
        """
        if self.inside:
            self._take_over_from_beside()
        self._take_lock()
        moves = _sealed_moves(self.folder)
        if moves is None or not (self.inside or moves["job"] == job):
            return False
        self._job = moves["job"]
        if completed := self._can_complete(moves):
            self._publish(moves, [name for name in _coming(moves) if self.path_of(name).exists()])
        self._published = completed and self._job == job
        self._job = job if self._published else None
        return self._published

    def start(self, job: str, resume: bool = True) -> None:
        """Keep what was staged only if it is for the same job."""
        self._job, self._published = job, False
        self._clear(keep=self._parts.name if resume else "")
        shutil.rmtree(self._parts / _WHOLE, ignore_errors=True)
        self._parts.mkdir(exist_ok=True)

    def join(self, job: str) -> None:
        """Share a job's staging, as a rank other than the one that holds the lock."""
        self._job = job

    def _take_over_from_beside(self) -> None:
        """Bring in what a run left when the output did not exist yet."""
        earlier = Staging(self.output, inside=False)
        if not earlier.folder.exists():
            return
        earlier._take_lock()
        try:
            if any(earlier.folder.glob("*/*.part")) or any(earlier.folder.glob(f"*/{_WHOLE}")):
                (earlier.folder / _SEALED).unlink(missing_ok=True)  # Someone else has made the output.
            earlier.folder.rename(self.folder)
        except OSError:  # The output may be another file system, or have a staging folder.
            earlier._discard()
        finally:
            earlier.release()

    def _can_complete(self, moves: Moves) -> bool:
        """Whether a killed run's moves can be finished.

        Not if someone has since deleted a file that had arrived, or changed one that is still to go.
        """
        waiting = {name for name in _coming(moves) if self.path_of(name).exists()}
        if not all(name in waiting or (self._target / name).exists() for name in _coming(moves)):
            return False
        going = (*waiting, *moves["stale"]) if waiting and "old" in moves else ()
        return all(_state(self._target / name) in (None, moves["old"].get(name)) for name in going)

    def _take_lock(self) -> None:
        if self.folder.is_symlink():
            raise BridgeError(f"{self.folder} is a link, and the name is kept for unfinished work. Remove it.")
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / _LOCK
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = os.path.samestat(os.fstat(lock), path.stat())  # Not if its holder just removed it.
        except OSError as error:
            # Some network file systems are mounted without locks.
            taken = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
        if not taken:
            os.close(lock)
            raise BridgeError(f"Another run is writing {self.output}. Wait for it, or choose another output.")
        self._lock = lock

    def commit(self, files: Sequence[str], markers: Sequence[str], stale: Sequence[str]) -> None:
        """Put the staged files in place. From the moment that the moves are on disk, any later run completes them."""
        moves: Moves = {"job": self._job, "files": [*files], "markers": [*markers], "stale": [*stale]}
        moves["old"] = {name: _state(self._target / name) for name in (*files, *markers, *stale)}
        draft = self._parts / _SEALED
        draft.write_text(json.dumps(moves))
        sync(draft)
        sync(self._parts)
        for name in _coming(moves):
            self.path_of(name).stat()  # Raises before anything old is touched, if a file has gone.
        draft.replace(self.folder / _SEALED)
        sync(self.folder)
        self._publish(moves, _coming(moves))
        self._published = True

    @property
    def _target(self) -> Path:
        return self.output if self.inside else self._parts / _WHOLE

    def _publish(self, moves: Moves, waiting: Sequence[str]) -> None:
        target = self._target
        files, markers = ([name for name in waiting if name in own] for own in ({*moves["files"]}, {*moves["markers"]}))
        if waiting:
            # The old markers go first, so that no reader ever finds a mixture.
            self._set_aside([*reversed(markers), *moves["stale"], *files])
        for folder in sorted({parent for name in moves["stale"] for parent in Path(name).parents[:-1]}, reverse=True):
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
        for old in self._parts.glob("*.old"):
            old.unlink()

    def _set_aside(self, names: Sequence[str]) -> None:
        """All of the old files or none: that one is immutable, mounted or another user's shows only now."""
        moved = []
        try:
            for path in (self._target / name for name in names):
                if os.path.lexists(path):
                    moved.append((path.rename(self._parts / f"{uuid.uuid4().hex}.old"), path))
        except OSError as error:
            for aside, path in reversed(moved):
                aside.rename(path)
            (self.folder / _SEALED).unlink()
            raise type(error)(
                f"{error.filename} cannot be replaced ({error.strerror}), so {self.output} was left as it was."
            ) from error

    def _clear(self, keep: str) -> None:
        doomed = [path for path in self.folder.iterdir() if path.name not in (_LOCK, keep)]
        # Renamed first: where locks fail, another run then loses all its files at once, and cannot add to them.
        for path in [path.rename(self.folder / f"{uuid.uuid4().hex}.gone") for path in doomed]:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove(self) -> None:
        """Remove the staging folder.

        Does nothing unless this process holds the lock, and all that is staged is its own and spent.

        Files on their way into place stay: the old may be gone.
        """
        if self._lock is not None and (self._published or not (self.folder / _SEALED).exists()):
            others = {path.name for path in self.folder.glob("*/") if not path.suffix} - {self._parts.name}
            if not others:
                self._discard()
        self.release()

    def _discard(self) -> None:
        self._clear(keep=_SEALED)
        (self.folder / _SEALED).unlink(missing_ok=True)
        (self.folder / _LOCK).unlink(missing_ok=True)
        self.release()  # NFS keeps a deleted file, and so its folder, for as long as it is open.
        with suppress(OSError):  # The next run may be in it already.
            self.folder.rmdir()

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def _coming(moves: Moves) -> list[str]:
    return [*moves["files"], *moves["markers"]]


def _state(path: Path) -> list[int] | None:
    return [(status := path.lstat()).st_size, status.st_mtime_ns] if os.path.lexists(path) else None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Not all can sync a folder.
            raise
    finally:
        os.close(descriptor)

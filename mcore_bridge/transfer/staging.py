"""The hidden folder in which an output grows, and the renames that make it appear."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.transfer.journal import Journal

_SUFFIX = ".mcore-bridge-partial"
_LOCK, _JOB, _SEALED, _WHOLE = "lock", "job", "sealed", "whole"


def require_vacant(output: Path, exist_ok: bool) -> None:
    # A sealed staging folder means that a run was killed while it moved its files here.
    _require_vacant(output, exist_ok or any((f / _SEALED).exists() for f in (output / _SUFFIX, _beside(output))))


def _require_vacant(output: Path, exist_ok: bool) -> None:
    nearest = next(path for path in (output, *output.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise FileExistsError(f"{nearest} exists and is not a folder. Choose another output.")
    if exist_ok or nearest != output:
        return
    # A freshly made volume has lost+found.
    if present := sorted(set(os.listdir(output)) - {_SUFFIX, "lost+found"}):
        raise FileExistsError(
            f"{output} already exists and holds {some_of(present, 3)}. "
            "Choose another output, or pass --exist_ok to write into it."
        )


def _beside(output: Path) -> Path:
    return output.parent / f".{output.name}{_SUFFIX}"


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


class Staging:
    """Beside a new output, which then appears by one rename.

    Inside an output that exists, which may be a mount point. There the files move one by one,
    the markers last. Staged files have names that no loader looks for, in a folder named after
    their job: where locks fail, or a rank outlives its run, two jobs still never share a file.
    """

    def __init__(self, output: Path, inside: bool) -> None:
        self.output, self._inside = output, inside
        self.folder = output / _SUFFIX if inside else _beside(output)
        self._lock: int | None = None
        self._job: str | None = None
        self._published = False

    @property
    def _parts(self) -> Path:
        if self._job is None:  # On a rank other than the one that holds the lock.
            self._job = (self.folder / _JOB).read_text()
        return self.folder / _digest(self._job)

    def path_of(self, name: str) -> Path:
        return self._parts / f"{_digest(name)}.part"

    def journal(self, rank: int) -> Journal:
        return Journal(self._parts, rank)

    def allocated_bytes(self) -> int:
        return sum(path.stat().st_blocks * 512 for path in self._parts.glob("*.part"))

    def acquire(self, job: str, exist_ok: bool) -> bool:
        """Lock the output, and keep what was staged only if it is for the same job.

        Returns whether that job had been written in full, and has now been put in place.
        """
        arrived = self._take_over_from_beside() if self._inside else None
        self._take_lock()
        if job in (arrived, self._finish_sealed(job)):
            return True
        try:
            _require_vacant(self.output, exist_ok and self._inside)
        except FileExistsError:
            if not (self.folder / _digest(job)).exists():  # Else only --exist_ok may have been forgotten.
                self.remove()
            raise
        self._job = job
        self._clear(keep=self._parts.name)
        self._parts.mkdir(exist_ok=True)
        (self.folder / _JOB).write_text(job)
        return False

    def _take_over_from_beside(self) -> str | None:
        """What a run left when the output did not exist yet. Returns its job if it did make the output."""
        earlier = Staging(self.output, inside=False)
        if not earlier.folder.exists():
            return None
        earlier._take_lock()
        try:
            moves = earlier._sealed_moves()
            if moves is None:
                with suppress(OSError):  # The output may be another file system, or have a staging folder.
                    earlier.folder.rename(self.folder)
                    return None
            arrived = moves and not (earlier.folder / _WHOLE).exists() and _all_there(moves, self.output)
            earlier._discard()
            return str(moves["job"]) if moves and arrived else None
        finally:
            earlier.release()

    def _finish_sealed(self, job: str) -> str | None:
        """Complete the moves of a run that was killed in them, and return its job."""
        moves = self._sealed_moves()
        if moves is None:
            return None
        self._job = moves["job"]
        waiting = {name for name in moves["files"] + moves["markers"] if self.path_of(name).exists()}
        # Someone may have deleted the files that had moved already.
        if (self._inside or self._job == job) and _all_there(moves, self._target, waiting):
            self._publish(moves)
            if self._job == job:
                return job
        (self.folder / _SEALED).unlink()
        self._job, self._published = None, False
        return None

    def _take_lock(self) -> None:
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
        """From the moment that the moves are on disk, any later run completes them."""
        moves = {"job": self._job, "files": [*files], "markers": [*markers], "stale": [*stale]}
        draft = self._parts / _SEALED
        draft.write_text(json.dumps(moves))
        sync(draft)
        sync(self._parts)
        draft.replace(self.folder / _SEALED)
        sync(self.folder)
        self._publish(moves)

    def _sealed_moves(self) -> dict[str, Any] | None:
        return json.loads((self.folder / _SEALED).read_text()) if (self.folder / _SEALED).exists() else None

    @property
    def _target(self) -> Path:
        return self.output if self._inside else self.folder / _WHOLE

    def _publish(self, moves: dict[str, Any]) -> None:
        target = self._target
        files, markers = ([n for n in moves[kind] if self.path_of(n).exists()] for kind in ("files", "markers"))
        # The old markers go first, so that no reader ever finds a mixture.
        for name in (*reversed(markers), *moves["stale"]):
            (target / name).unlink(missing_ok=True)
        for folder in sorted({parent for name in moves["stale"] for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):  # Even an empty iteration folder makes a folder look like Megatron's.
                (target / folder).rmdir()
        for names in (files, markers):
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                self.path_of(name).replace(target / name)
            for folder in {(target / name).parent for name in names}:
                sync(folder)
        if not self._inside:
            target.rename(self.output)
            sync(self.output.parent)
        self._published = True

    def _clear(self, keep: str) -> None:
        for path in self.folder.iterdir():
            if path.name in (_LOCK, keep):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove(self) -> None:
        """Does nothing unless this process holds the lock. Files on their way into place stay: the old may be gone."""
        if self._lock is not None and (self._published or not (self.folder / _SEALED).exists()):
            self._discard()
        self.release()

    def _discard(self) -> None:
        if self._job is not None and not self._published and not self._parts.exists():
            return  # Where locks fail, another run has taken the folder.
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


def _all_there(moves: dict[str, Any], folder: Path, waiting: Container[str] = ()) -> bool:
    return all(name in waiting or (folder / name).exists() for name in moves["files"] + moves["markers"])


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Not all can sync a folder.
            raise
    finally:
        os.close(descriptor)

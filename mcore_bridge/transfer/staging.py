"""The hidden folder in which an output grows, and the renames that make it appear."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.transfer.journal import Journal

_SUFFIX = ".mcore-bridge-partial"
_LOCK, _JOB, _SEALED = "lock", "job", "sealed"


def require_vacant(output: Path, exist_ok: bool) -> None:
    if output.exists() and not output.is_dir():
        raise FileExistsError(f"{output} exists and is not a folder. Choose another output.")
    # A sealed staging folder means that a run was killed while it moved its files here.
    if exist_ok or not output.exists() or (output / _SUFFIX / _SEALED).exists():
        return
    # A freshly made volume has lost+found.
    if present := sorted(set(os.listdir(output)) - {_SUFFIX, "lost+found"}):
        raise FileExistsError(
            f"{output} already exists and holds {some_of(present, 3)}. "
            "Choose another output, or pass --exist_ok to write into it."
        )


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


class Staging:
    """Beside a new output, which then appears by one rename.

    Inside an output that exists, which may be a mount point. There the files move one by one,
    the markers last. Staged files have names that no loader looks for.
    """

    def __init__(self, output: Path, inside: bool) -> None:
        self.output, self._inside = output, inside
        self.folder = output / _SUFFIX if inside else output.with_name(f".{output.name}{_SUFFIX}")
        self._lock: int | None = None

    def path_of(self, name: str) -> Path:
        return self.folder / f"{quote(name, safe='')}.part"

    def journal(self, rank: int) -> Journal:
        return Journal(self.folder, rank)

    def allocated_bytes(self) -> int:
        return sum(path.stat().st_blocks * 512 for path in self.folder.glob("*.part"))

    def acquire(self, job: str, exist_ok: bool) -> bool:
        """Lock the output, and keep what was staged only if it is for the same job.

        Returns whether that job had been written in full, and has now been put in place.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        same_job = (self.folder / _JOB).exists() and (self.folder / _JOB).read_text() == job
        if (self.folder / _SEALED).exists() and (same_job or self._inside):
            self._publish()
            if same_job:
                return True
        if not same_job:
            self._clear()
            (self.folder / _JOB).write_text(job)
        try:
            require_vacant(self.output, exist_ok and self._inside)
        except FileExistsError:
            self.remove()
            raise
        return False

    def _take_lock(self) -> None:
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
        draft = self.folder / f"{_SEALED}.draft"
        draft.write_text(json.dumps({"files": files, "markers": markers, "stale": stale}))
        sync(draft)
        draft.replace(self.folder / _SEALED)
        sync(self.folder)
        self._publish()

    def _publish(self) -> None:
        moves = json.loads((self.folder / _SEALED).read_text())
        target = self.output if self._inside else self.folder / "whole"
        files, markers = ([n for n in moves[kind] if self.path_of(n).exists()] for kind in ("files", "markers"))
        # The old markers go first, so that no reader ever finds a mixture.
        for name in (*reversed(markers), *moves["stale"]):
            (target / name).unlink(missing_ok=True)
        for names in (files, markers):
            for name in names:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                self.path_of(name).replace(target / name)
            for folder in {(target / name).parent for name in names}:
                sync(folder)
        if not self._inside:
            target.rename(self.output)
            sync(self.output.parent)
        (self.folder / _SEALED).unlink()

    def _clear(self) -> None:
        (self.folder / _SEALED).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()

    def remove(self) -> None:
        """Does nothing unless this process holds the lock."""
        if self._lock is not None:
            self._clear()
            (self.folder / _LOCK).unlink()
            self.release()  # NFS keeps a deleted file, and so its folder, for as long as it is open.
            shutil.rmtree(self.folder, ignore_errors=True)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Not all can sync a folder.
            raise
    finally:
        os.close(descriptor)

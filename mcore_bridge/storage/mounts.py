"""What kind of file system a path is on, and what that can do."""

import errno
import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# By their type or their source. Some allow any write, and upload the whole file again each time that it is closed.
_OF_A_BUCKET = re.compile(r"rclone|gcsfuse|s3fs|mountpoint-s3|blobfuse|geesefs|goofys|ossfs|cosfs")
_OVER_A_NETWORK = re.compile(r"nfs|lustre|gpfs|beegfs|ceph|cifs|smb|wekafs|panfs|9p|virtiofs|fuse($|\.)")
_PATIENCE_SECONDS = 75  # NFS remembers that a name is absent for up to a minute.


def kinds_of_mount() -> Callable[[Path], tuple[str, str]]:
    """A function from a path to the type and the source of its mount."""
    mounts = {Path(mount.mountpoint): (mount.fstype, mount.device) for mount in psutil.disk_partitions(all=True)}

    def kind_of(path: Path) -> tuple[str, str]:
        real = Path(os.path.realpath(path))
        return next((mounts[place] for place in (real, *real.parents) if place in mounts), ("", ""))

    return kind_of


def is_bucket_mount(path: Path) -> bool:
    kind, source = kinds_of_mount()(path)
    return "fuse" in kind and bool(_OF_A_BUCKET.search(kind) or _OF_A_BUCKET.match(source))


def is_over_a_network(kind: str) -> bool:
    return bool(_OVER_A_NETWORK.match(kind)) and "overlay" not in kind


class Abilities(NamedTuple):
    rewrites: bool  # a file that was closed, at any offset, and cuts it short
    renames_files: bool
    renames_folders: bool


def abilities_in(folder: Path) -> Abilities:
    """Found by trying, so that what a mount cannot do shows before the first weight is written."""
    for earlier in folder.glob("*.trial"):  # of a run that was killed
        shutil.rmtree(earlier, ignore_errors=True)
    trial = folder / f"{uuid.uuid4().hex}.trial"
    first, second = trial / "a" / "first", trial / "a" / "second"

    def rewrite() -> None:
        with second.open("r+b", buffering=0) as file:
            file.seek(1)
            file.write(b"xy")
        os.truncate(second, 2)

    try:
        first.parent.mkdir(parents=True)
        for file in (first, second):
            file.write_bytes(b"?")
        return Abilities(
            _works(rewrite),
            _works(lambda: first.rename(first.with_name("moved"))),
            _works(lambda: first.parent.rename(trial / "b")),
        )
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True


def try_lock(descriptor: int) -> bool:
    """Lock an open file or folder. False if another holds it; True too on a mount that has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)
    return True


def wait_until_visible(path: Path) -> None:
    """Wait for what another machine has just made. This one may remember that it was absent."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        # A listing makes NFS, and most others, ask the server again.
        for folder in reversed(path.parents):
            with suppress(OSError), os.scandir(folder) as entries:
                for _ in entries:
                    pass
        if not path.exists():
            time.sleep(0.2)


def sync(path: Path) -> None:
    """Make a file, or the names in a folder, last through a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the bytes in the drive's cache.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Not all can sync a folder.
            raise
    finally:
        os.close(descriptor)

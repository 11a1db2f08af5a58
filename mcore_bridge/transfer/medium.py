"""Storage that takes a file only whole and from its start: a bucket, or a mount of one."""

import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.storage.bucket import MAX_COPY_BYTES, PART_BYTES, Bytes, NotAsExpected
from mcore_bridge.storage.bucket_path import BucketPath, afresh
from mcore_bridge.storage.lease import Lease
from mcore_bridge.storage.mounts import abilities_in, try_lock, wait_until_visible
from mcore_bridge.transfer.checksums import has_checksum
from mcore_bridge.transfer.moves import read_record
from mcore_bridge.transfer.sink import LOCK, STAGING, is_being_written

_TRIAL = "trial"


class Medium(ABC):
    """A copy of it, as another rank gets one, can tell whether the run still has the lock, but does not hold that."""

    has_marks: bool  # A file tells which job wrote it, and every machine sees it at once.

    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output / STAGING

    @abstractmethod
    def lock(self) -> None: ...

    @abstractmethod
    def is_locked_by_us(self) -> bool: ...

    @abstractmethod
    def shows_lock(self, folder: Path) -> bool:
        """Whether another place has our lock, and so is the output under another name."""

    @abstractmethod
    def unlock(self, along: Sequence[Path] = ()) -> None:
        """Give the lock up, if this process holds it, and delete the files `along` in the same step."""

    @abstractmethod
    def write(self, path: Path, size: int, blocks: Iterator[Bytes], mark: str, parallel: int = 1) -> None:
        """Write a file. One of that name is replaced if it is hidden, or has this mark."""

    def is_marked(self, path: Path, mark: str) -> bool:
        """Whether there is such a file, and it tells that that job wrote it."""
        return False

    @abstractmethod
    def is_whole(self, path: Path, mark: str, checksum: tuple[int, int]) -> bool: ...

    @abstractmethod
    def require_moves(self, files: Sequence[OutputFile]) -> None:
        """Raise unless files like these can be moved."""

    @abstractmethod
    def move(self, path: Path, to: Path) -> None: ...

    @abstractmethod
    def delete(self, paths: Sequence[Path]) -> None: ...

    def require_lock(self) -> None:
        if not self.is_locked_by_us():
            raise BridgeError(
                f"Another run has taken over {self.output}, or {self.folder} was deleted. Wait for that run, or try "
                "again."
            )


class InBucket(Medium):
    has_marks = True

    def __init__(self, output: Path) -> None:
        super().__init__(output)
        self._bucket = cast(BucketPath, output).view.bucket
        self._lease = Lease(self._bucket, _key(self.folder / LOCK))

    def lock(self) -> None:
        if not self._lease.take():
            raise is_being_written(self.output)
        self._bucket.delete([_key(self.folder / _TRIAL)])  # If that is denied, it shows now and not at the end.

    def is_locked_by_us(self) -> bool:
        return self._lease.is_ours()

    def shows_lock(self, folder: Path) -> bool:
        return self._lease.is_held_by(read_record(afresh(folder) / STAGING / LOCK) or {})

    def unlock(self, along: Sequence[Path] = ()) -> None:
        self._lease.give_up(list(map(_key, along)))

    def write(self, path: Path, size: int, blocks: Iterator[Bytes], mark: str, parallel: int = 1) -> None:
        key, is_hidden = _key(path), path.is_relative_to(self.folder)

        def checked() -> Iterator[Bytes]:
            yield from blocks
            if not is_hidden:  # The last request of an upload in parts takes no condition.
                self._require_free(path, mark)

        if size > PART_BYTES:
            self._bucket.upload(key, size, checked(), mark, parallel)
            return
        data = b"".join(blocks)
        try:
            self._bucket.put(key, data, mark, only_if=is_hidden)
        except NotAsExpected:
            self._require_free(path, mark)
            self._bucket.put(key, data, mark)

    def _require_free(self, path: Path, mark: str) -> None:
        if (found := self._bucket.head(_key(path))) and found.mark != mark:
            self.require_lock()
            raise appeared_meanwhile(path)

    def is_marked(self, path: Path, mark: str) -> bool:
        return (found := self._bucket.head(_key(path))) is not None and found.mark == mark

    def is_whole(self, path: Path, mark: str, checksum: tuple[int, int]) -> bool:
        """An object appears only whole, and one job always writes the same bytes, so it need not be read back."""
        return (found := self._bucket.head(_key(path))) is not None and (found.mark, found.size) == (mark, checksum[0])

    def require_moves(self, files: Sequence[OutputFile]) -> None:
        largest = max(files, key=lambda file: file.size)
        if largest.size > MAX_COPY_BYTES and self._bucket.url.startswith("s3:"):
            raise BridgeError(
                f"{self.output} holds files that must stay until the new ones are whole. Those are then copied into "
                f"place, which S3 does only up to 5 GiB, and {largest.name} has {largest.size:,} bytes. Choose a "
                "new output, or a smaller max_shard_size."
            )
        if self._lease.is_taken:
            self._bucket.copy(_key(self.folder / LOCK), _key(self.folder / _TRIAL))

    def move(self, path: Path, to: Path) -> None:
        self._bucket.copy(_key(path), _key(to))
        old, new = self._bucket.head(_key(path)), self._bucket.head(_key(to))
        if not (old and new and (new.size, new.mark) == (old.size, old.mark)):
            raise OSError(f"The store has not finished its copy of {to}. Run the same command again.")
        self.delete([path])

    def delete(self, paths: Sequence[Path]) -> None:
        self._bucket.delete(list(map(_key, paths)))


def _key(path: Path) -> str:
    return cast(BucketPath, path).key


def appeared_meanwhile(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} was put there by something else while the output was written. Move it away and run the command "
        "again, which keeps what it has written. --exist_ok would replace it."
    )


class OnMount(Medium):
    """Such a mount's locks hold only on one machine. Between machines, the later run takes over."""

    has_marks = False

    def __init__(self, output: Path) -> None:
        super().__init__(output)
        self._token: Path | None = None
        self._descriptor: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_token": None, "_descriptor": None}

    def lock(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.folder, os.O_RDONLY)
        if not try_lock(self._descriptor):
            raise is_being_written(self.output)
        token, trial = (self.folder / f"{LOCK}.{uuid.uuid4().hex}" for _ in range(2))
        for path in (trial, token):
            path.write_bytes(b"?")
        self._token = token
        try:
            self.delete([path for path in self.folder.glob(f"{LOCK}*") if path != token])
        except OSError as error:
            raise PermissionError(
                f"Files in {self.output} cannot be deleted ({error.strerror}), and a job must tidy up after itself. "
                "Mount it so that they can, as Mountpoint's --allow-delete does, or give the bucket's URL."
            ) from error

    def is_locked_by_us(self) -> bool:
        return self._token is None or self._token.exists()  # Another machine's cache may not show it.

    def shows_lock(self, folder: Path) -> bool:
        return self._token is not None and (afresh(folder) / STAGING / self._token.name).exists()

    def unlock(self, along: Sequence[Path] = ()) -> None:
        with suppress(OSError):
            if self._token and self._token.exists():
                self.delete([*along, self._token])
                for folder in (*self.folder.glob("*/"), self.folder):
                    folder.rmdir()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._token = self._descriptor = None

    def write(self, path: Path, size: int, blocks: Iterator[Bytes], mark: str, parallel: int = 1) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("xb") as file:
            for block in blocks:
                file.write(block)
            file.flush()
            os.fsync(file.fileno())

    def is_whole(self, path: Path, mark: str, checksum: tuple[int, int]) -> bool:
        return has_checksum(path, checksum)

    def require_moves(self, files: Sequence[OutputFile]) -> None:
        if self._token and not abilities_in(self.folder).renames_files:
            raise BridgeError(
                f"{self.output} is on a mount that cannot rename files. That is needed to replace files, and by "
                "Megatron's own saver. Convert into a new folder, or write to a disk or to the bucket's URL."
            )

    def move(self, path: Path, to: Path) -> None:
        wait_until_visible(path)
        to.parent.mkdir(parents=True, exist_ok=True)
        path.replace(to)

    def delete(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for folder in sorted({parent for path in paths for parent in path.parents}, reverse=True):
            if self.output in folder.parents and folder != self.folder:
                with suppress(OSError):
                    folder.rmdir()

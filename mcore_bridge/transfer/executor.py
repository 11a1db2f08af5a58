"""Takes an output from its layout to its place: checks, staging, writing, commit."""

import errno
import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import MANIFEST
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.transfer.file_writer import FileWriter
from mcore_bridge.transfer.manifest import manifest_file, read_checksums
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transfer.staging import Staging, nearest_folder, sync
from mcore_bridge.version import __version__


@dataclass
class Job:
    output: Output
    folder: Path
    provenance: Mapping[str, Any]  # the source and the options, for the manifest
    # The files that the values come from. None if they come from memory, so that nothing can be resumed.
    inputs: Sequence[Path] | None
    exist_ok: bool = False
    threads: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=Progress)

    def shares(self) -> list[list[OutputFile]]:
        """The files of each rank. No two write to one file, which is unsafe on some network file systems."""
        shares: list[list[OutputFile]] = [[] for _ in range(self.ranks.size)]
        total = max(sum(file.size for file in self.output.files if file.segments), 1)
        position = 0
        for file in self.output.all_files:
            rank = int((position + file.size / 2) * self.ranks.size / total) if file.segments else 0
            shares[rank].append(file)
            position += file.size if file.segments else 0
        return shares

    def run(self, fill: Callable[[FileWriter], object]) -> int:
        """`fill` writes this rank's segments. Returns the bytes that an interrupted run had left in place."""
        ranks = self.ranks
        staging = Staging(self.folder, inside=ranks.first(self.folder.exists))
        try:
            already_whole = ranks.first(lambda: self._prepare(staging))
            resumed = self.output.size if already_whole else self._write(staging, fill)
            ranks.first(staging.remove)
            return resumed
        except BaseException as error:
            # Bad input would fail again in the same place, so its leftovers are of no use.
            if isinstance(error, BridgeError) or self.inputs is None:
                staging.remove()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise BridgeError(
                    f"The disk filled up while {self.folder} was written. Free some space and run the same "
                    f"command again: it resumes from {staging.folder}."
                ) from error
            raise
        finally:
            staging.release()

    def _prepare(self, staging: Staging) -> bool:
        if staging.acquire(self._fingerprint(), self.exist_ok):
            return True
        needed, free = self.output.size - staging.allocated_bytes(), free_bytes(self.folder)
        if free is not None and needed > free:
            # An OSError, so that what an earlier run staged is kept.
            if not staging.allocated_bytes():
                staging.remove()
            raise OSError(
                f"{self.folder} needs {needed:,} more bytes, and its disk has {free:,} free. "
                "Free some space, or choose another output."
            )
        return False

    def _write(self, staging: Staging, fill: Callable[[FileWriter], object]) -> int:
        ranks = self.ranks
        files = self.shares()[ranks.rank]
        self.progress.begin("Writing", sum(file.size for file in files if file.segments))
        writer = ranks.own(lambda: FileWriter(staging, files, self.progress, ranks.rank))
        ranks.own(lambda: fill(writer))
        self.progress.begin("Syncing")
        results = ranks.each(lambda: (writer.finish(self.threads), writer.resumed_bytes))
        crcs = {name: crc for own, _ in results for name, crc in own.items()}
        ranks.first(lambda: commit(staging, self.output, self.provenance, crcs))
        return sum(resumed for _, resumed in results)

    def _fingerprint(self) -> str:
        """Equal only for runs that write the same bytes to the same places."""
        if self.inputs is None:
            return uuid.uuid4().hex
        digest = hashlib.sha256(json.dumps([__version__, self.provenance]).encode())
        for path in (*self.inputs, *(file.copy_of for file in self.output.all_files if file.copy_of)):
            status = path.stat()
            digest.update(ascii((str(path), status.st_size, status.st_mtime_ns)).encode())
        for file in self.output.all_files:
            digest.update(ascii((file.name, file.size)).encode() + file.content)
        return digest.hexdigest()


def commit(staging: Staging, output: Output, provenance: Mapping[str, Any], crcs: Mapping[str, int]) -> None:
    """Add the manifest to the staged files, and put them all in place."""
    manifest = manifest_file(provenance, output.all_files, crcs)
    staging.path_of(manifest.name).write_bytes(manifest.content)
    sync(staging.path_of(manifest.name))
    files = [manifest.name, *(file.name for file in output.files)]
    markers = [file.name for file in output.markers]
    staging.commit(files, markers, sorted(_earlier_files(staging.output, output) - {*files, *markers}))


def _earlier_files(folder: Path, output: Output) -> set[str]:
    """What an earlier output left in the folder. Files that the user put there are not among them."""
    names = {path.relative_to(folder).as_posix() for pattern in output.replaces for path in folder.glob(pattern)}
    if (folder / MANIFEST).exists():
        with suppress(BridgeError):
            names |= set(read_checksums(folder))
    return names


def free_bytes(path: Path) -> int | None:
    """None on a file system that does not tell, as some object-store mounts do not."""
    usage = shutil.disk_usage(nearest_folder(path))
    return usage.free if usage.total else None

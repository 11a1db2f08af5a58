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
            fingerprint = ranks.first(self._fingerprint)
            already_whole = ranks.first(lambda: self._prepare(staging, fingerprint))
            resumed = self.output.size if already_whole else self._write(staging, fill, fingerprint)
            ranks.first(staging.remove)
            return resumed
        except BaseException as error:
            # Bad input would fail again in the same place, so its leftovers are of no use.
            if isinstance(error, BridgeError) or self.inputs is None:
                staging.remove()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                resume = "" if self.inputs is None else f": it resumes from {staging.folder}"
                raise BridgeError(
                    f"The disk filled up while {self.folder} was written. "
                    f"Free some space and run the same command again{resume}."
                ) from error
            raise
        finally:
            staging.release()

    def _prepare(self, staging: Staging, fingerprint: str) -> bool:
        self._require_free_places()
        if staging.acquire(fingerprint, self.exist_ok):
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

    def _require_free_places(self) -> None:
        """No file that will be replaced or removed may be a folder, or be the source by way of a link."""
        if not self.folder.exists():
            return
        sources = {path.resolve() for path in self.inputs or ()}
        for name in sorted({file.name for file in self.output.all_files} | _earlier_files(self.folder, self.output)):
            path = self.folder / name
            if path.parent.resolve() / path.name in sources:
                raise BridgeError(f"{path} is a file of the source, which is never written to. Choose another output.")
            if path.is_dir() or (path.parent.exists() and not path.parent.is_dir()):
                raise BridgeError(f"Something else is in the way of {path}. Move it, or choose another output.")

    def _write(self, staging: Staging, fill: Callable[[FileWriter], object], fingerprint: str) -> int:
        ranks = self.ranks
        files = self.shares()[ranks.rank]
        self.progress.begin("Writing", sum(file.size for file in files if file.segments))
        writer = ranks.own(lambda: FileWriter(staging, files, self.progress, ranks.rank))
        ranks.own(lambda: fill(writer))
        self.progress.begin("Syncing")
        results = ranks.each(lambda: (writer.finish(self.threads), writer.resumed_bytes))
        if self.inputs is not None and ranks.first(self._fingerprint) != fingerprint:
            raise BridgeError(
                f"The source changed while it was read, so {self.folder} was not written. "
                "Wait until nothing writes to the source, and run the command again."
            )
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
            digest.update(
                ascii((file.name, file.size, [segment.offset for segment in file.segments])).encode() + file.content
            )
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
    return {name for name in names if not (folder / name).is_dir()}


def free_bytes(path: Path) -> int | None:
    """None on a file system that does not tell, as some object-store mounts do not."""
    usage = shutil.disk_usage(nearest_folder(path))
    return usage.free if usage.total else None

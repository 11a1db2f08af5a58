"""Takes an output from its layout to its place: checks, staging, writing, commit."""

import errno
import hashlib
import json
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.checksum import Seen
from mcore_bridge.formats.contents import Replacement
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.manifest import MANIFEST, Checksums, listed_files, manifest_file
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.storage.bucket_path import afresh, in_bucket
from mcore_bridge.storage.mounts import wait_until_visible
from mcore_bridge.transfer import vacancy
from mcore_bridge.transfer.agreement import require_agreement
from mcore_bridge.transfer.checksums import finish_checksums, has_checksum
from mcore_bridge.transfer.medium import appeared_meanwhile
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transfer.sink import Sink, Writer, is_sealed, is_unfinished, sealed_job
from mcore_bridge.transfer.sinks import locked_sink, remove_folder, sink_for
from mcore_bridge.transfer.staging import Staging, staged_bytes
from mcore_bridge.transfer.whole_files import WholeFiles
from mcore_bridge.version import __version__

SCRATCH_PREFIX = ".check-mcore-bridge-"  # of the folders in an output that its check makes and removes


@dataclass
class Delivery:
    """One output on its way into one folder. Every method is collective."""

    folder: Path
    provenance: Mapping[str, Any] = field(default_factory=dict)  # the source and the options, for the manifest
    # The files that the values come from. None if they come from memory, so that no later run is the same job.
    inputs: Ledger | None = None
    exist_ok: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=Progress)
    resumes: bool = True  # False where the bytes pass through a model, and so can only be written in one go
    by_saver: bool = False  # Megatron's own saver writes the files, in a folder from which they are renamed.

    def __post_init__(self) -> None:
        self.replacement = Replacement(None)
        if self.by_saver and in_bucket(self.folder):
            raise BridgeError(
                f"Megatron's own saver cannot write to a bucket, such as {self.folder}. Save to a disk and convert "
                "from there, or leave out --via model. save_weights takes a URL."
            )
        self.arrived = False  # the output is in place, perhaps since an earlier run
        self.stays_unfinished = False  # in place, but the next run of the job takes it up again
        self.resumed_bytes = 0
        self.source_warnings: list[str] = []
        self._sink: Sink | None = None

    @property
    def warnings(self) -> list[str]:
        return [*self.source_warnings, *self.replacement.warnings(self.folder)]

    @property
    def sink(self) -> Sink:
        assert self._sink is not None, "only within `begun`"
        return self._sink

    def rehearse(self, output: Output) -> None:
        """Raise what the real run would raise before its first byte."""
        job = self._agreed_job(output)

        def look() -> Replacement:
            folder, sink = afresh(self.folder), sink_for(self.folder)
            whole = sealed_job(folder) == job and bool(staged_bytes(folder) or self._is_in_place(output))
            own = sink.own_files()
            vacancy.require_empty(folder, self.exist_ok or whole, own)
            if whole:
                return Replacement(None)
            replacement = self._survey(folder, output, own, room=True)
            sink.rehearse(output, self._keeps_apart(replacement))
            return replacement

        self.replacement = self.ranks.first(look)

    @contextmanager
    def begun(self, output: Output) -> Iterator[None]:
        """Holds the folder. The job counts as unfinished until the outermost of these blocks ends.

        So a caller may check or upload the output within it: no other run can replace the files meanwhile,
        and after a kill the same command finds them as its own.
        """
        if self._sink is not None:
            yield
            return
        ranks, job = self.ranks, self._agreed_job(output)
        self._sink = ranks.first(lambda: sink_for(self.folder))
        try:
            self.arrived, self.replacement, shared = ranks.first(lambda: self._prepare(output, job))
            self.resumed_bytes = output.size if self.arrived else 0
            if ranks.rank:
                self._sink = shared
            ranks.on_all(lambda: self.sink.join() if ranks.rank and not self.arrived else None)
            yield
            if not self.stays_unfinished:
                ranks.first(self.sink.remove)
        except BaseException as error:
            self._after_failure(error)
            raise
        finally:
            self.sink.release()
            self._sink = None

    def _after_failure(self, error: BaseException) -> None:
        if self.arrived and self.inputs is not None:
            return
        resumable = self.resumes and self.inputs is not None
        # Bad input would fail again in the same place, so its leftovers are of no use.
        if not self.ranks.rank and (isinstance(error, BridgeError) or not resumable or not self.sink.holds_work()):
            with suppress(OSError):  # The first error tells more, and the next run tidies up.
                self.sink.remove()
        if isinstance(error, FileNotFoundError) and str(error.filename).startswith(str(self.sink.folder)):
            raise BridgeError(
                f"What was written for {self.folder} is gone from {self.sink.folder}. It was deleted, or another "
                "run has taken over on a file system without locks. Wait for that run, or try again."
            ) from error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            resume = f": it resumes from {self.sink.folder}" if self.sink.folder.exists() else ""
            raise BridgeError(
                f"The disk filled up while {self.folder} was written. Free some space and try again{resume}."
            ) from error

    def _agreed_job(self, output: Output) -> str:
        """A key that is equal only for runs which write the same weights to the same places."""
        if self.inputs is None:
            return self.ranks.first(lambda: uuid.uuid4().hex)
        require_agreement(self.inputs, self.ranks)
        self.ranks.on_all(self.inputs.require_unchanged)
        digest = hashlib.sha256(json.dumps([__version__, self.provenance], default=str).encode())
        digest.update(ascii(sorted(self.inputs.stamps.items())).encode())
        for file in (file for file in output.all_files if not file.copy_of):  # Those are copied anew each time.
            digest.update(
                ascii((file.name, file.size, [part.offset for part in file.segments])).encode() + file.content
            )
        jobs = self.ranks.gather(digest.hexdigest())
        if len(set(jobs)) > 1:
            self.ranks.raise_on_all(BridgeError("The ranks were given different options. Start all with one command."))
        return jobs[0]

    def _prepare(self, output: Output, job: str) -> tuple[bool, Replacement, Sink]:
        folder = afresh(self.folder)
        # So that a folder which is refused is not even locked.
        if not is_sealed(folder) and not is_unfinished(folder):
            vacancy.require_empty(folder, self.exist_ok)
            self._survey(folder, output)
        self._sink = sink = locked_sink(self.sink)
        whole = sink.acquire(job) and self._is_in_place(output)
        folder, own = afresh(self.folder), sink.own_files()
        vacancy.require_empty(folder, self.exist_ok or whole, own)
        replacement = self._survey(folder, output, own, room=not whole)
        if isinstance(sink, WholeFiles) and replacement.replaced and self.inputs:
            for home in {place for file in self.inputs.stamps for place in (file.parent, root_of(file.parent))}:
                if sink.medium.shows_lock(home):
                    raise BridgeError(
                        f"{self.folder} is the input {home}, which is never written to. Choose another output."
                    )
        for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
            remove_folder(scratch)
        if whole:
            return True, Replacement(None, leftovers=replacement.leftovers), sink.for_others()
        sink.start(job, self.resumes and self.inputs is not None, output, self._keeps_apart(replacement))
        return False, replacement, sink.for_others()

    def _keeps_apart(self, replacement: Replacement) -> bool:
        """Whether the new files must stay hidden until all are there, because a loader finds others in their place."""
        return self.by_saver or bool(replacement.replaced or replacement.leftovers)

    def _survey(self, folder: Path, output: Output, own: Collection[str] = (), room: bool = False) -> Replacement:
        inputs = list(self.inputs.stamps) if self.inputs else []
        replacement = vacancy.survey(folder, output, inputs, own)
        if room:
            held = staged_bytes(folder) + sum(
                (folder / name).stat().st_size for name in own if (folder / name).exists()
            )
            vacancy.require_room(folder, output, held)
        return replacement

    def _is_in_place(self, output: Output) -> bool:
        """Whether what an earlier run of this job put there is still what this one would write."""
        folder = afresh(self.folder)
        written = listed_files(folder)
        copies = {file.name: file.copy_of for file in output.all_files if file.copy_of}
        return (
            bool(written)
            and all(has_checksum(path, written.get(name)) for name, path in copies.items())
            and all(has_checksum(folder / name, checksum) for name, checksum in written.items())
        )

    def shares(self, output: Output) -> list[list[OutputFile]]:
        """The files of each rank. No two write to one file, which is unsafe on some network file systems."""
        shares: list[list[OutputFile]] = [[] for _ in range(self.ranks.size)]
        total = max(sum(file.size for file in output.files if file.segments), 1)
        position = 0
        for file in output.all_files:
            rank = int((position + file.size / 2) * self.ranks.size / total) if file.segments else 0
            shares[rank].append(file)
            position += file.size if file.segments else 0
        return shares

    def write(self, output: Output, fill: Callable[[Writer], object], threads: int | None = None) -> None:
        """Put the output in place, unless it is there. `fill` writes this rank's segments."""
        with self.begun(output):
            if self.arrived:
                return
            ranks, files, seen = self.ranks, self.shares(output)[self.ranks.rank], Seen()
            self.progress.begin("Writing", sum(file.size for file in files if file.segments))
            rereads = self.inputs is not None and _may_have_checksums(self.inputs)
            writer = ranks.on_all(lambda: self.sink.writer(files, self.progress, ranks.rank, rereads))
            with seen.watching():
                ranks.on_all(lambda: fill(writer))
            self.source_warnings += finish_checksums(seen, ranks, threads)
            self.progress.begin("Syncing")
            results = ranks.each(lambda: (writer.finish(threads), writer.resumed_bytes))
            self.resumed_bytes = sum(resumed for _, resumed in results)
            self.commit(output, {name: checksum for own, _ in results for name, checksum in own.items()})

    def commit(self, output: Output, checksums: Checksums) -> None:
        """Add the manifest to the staged files, and put them all in place."""
        if self.inputs is not None:
            self.ranks.on_all(self.inputs.require_unchanged)
        self.replacement = self.ranks.first(lambda: self._commit(output, checksums))
        self.arrived = True
        if self.ranks.rank and isinstance(self.sink, Staging):  # What comes next may read it on any machine.
            for name in (MANIFEST, *(file.name for file in output.markers)):
                wait_until_visible(self.folder / name)

    def _commit(self, output: Output, checksums: Checksums) -> Replacement:
        own = self.sink.own_files()
        replacement = self._survey(afresh(self.folder), output, own)  # Hours may have passed.
        if replacement.replaced and isinstance(self.sink, WholeFiles) and not self.sink.apart:
            raise appeared_meanwhile(self.folder / replacement.replaced[0])
        if not self.sink.inside and self.folder.is_dir() and any(self.folder.iterdir()):
            raise FileExistsError(
                f"{self.folder} was made and filled by something else while the output was written. Move it away, "
                "or pass --exist_ok, and run the command again: it keeps what it has written."
            )
        if replacement.replaced and not self.exist_ok:
            vacancy.require_empty(afresh(self.folder), exist_ok=False)
        manifest = manifest_file(self.provenance, {file.name: checksums[file.name] for file in output.all_files})
        self.sink.writer([manifest], Progress(), 0).finish(1)
        files, markers = ([file.name for file in part] for part in ([manifest, *output.files], output.markers))
        self.sink.commit(files, markers, replacement.removed)
        return replacement


def _may_have_checksums(inputs: Ledger) -> bool:
    """Every format of weights has them but safetensors, for which only a manifest can."""
    weights = (path for path, stamp in inputs.stamps.items() if stamp.version is not None)
    return any(path.suffix != ".safetensors" or path.with_name(MANIFEST) in inputs.stamps for path in weights)

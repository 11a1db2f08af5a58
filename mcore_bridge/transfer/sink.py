"""What takes an output's files and makes them appear, on whatever storage, and what all kinds of it share."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from mcore_bridge.errors import BridgeError, OutputBusy
from mcore_bridge.formats.manifest import Checksums
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.mapping.store import Store
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.transfer.moves import Moves
from mcore_bridge.transfer.progress import Progress

STAGING = ".mcore-bridge-partial"
LOCK, BEGUN, SEALED = "lock", "begun", "sealed"
_NAME_BYTES = 255  # the longest name on Linux's file systems


class Writer(Protocol):
    """Fills one rank's files."""

    @property
    def resumed_bytes(self) -> int: ...

    def write(self, store: Store, threads: int | None) -> None:
        """Write the store's tensors. With one thread, it is read by the caller's, in the order of the files."""

    def finish(self, threads: int | None) -> Checksums:
        """Write the small files, and make all of them last."""


class Sink(ABC):
    """Rank 0 holds its lock, and calls all but `join` and `writer`. Each other rank gets a copy from `for_others`."""

    output: Path
    folder: Path  # the hidden one, with unfinished work
    inside: bool  # whether that lies in the output
    job: str | None = None

    @property
    def parts(self) -> Path:
        return self.folder / digest(str(self.job))

    def path_of(self, name: str) -> Path:
        """Where a file waits for the commit, under a name that no loader looks for."""
        return self.parts / f"{digest(name)}.part"

    @abstractmethod
    def acquire(self, job: str) -> bool:
        """Lock the output, and complete the moves of a run that was killed in them.

        Returns whether they were those of `job`, whose files have then all been put in place.
        """

    def own_files(self) -> set[str]:
        """The files in the output that an unfinished run has written. They count as absent."""
        return set()

    def rehearse(self, output: Output, apart: bool) -> None:  # noqa: B027
        """Raise if `start` would."""

    @abstractmethod
    def start(self, job: str, resume: bool, output: Output, apart: bool) -> None:
        """Keep earlier work only if it is of the same job. `apart`: no file may arrive before the commit."""

    @abstractmethod
    def for_others(self) -> "Sink": ...

    def join(self) -> None:  # noqa: B027
        """Get ready to write, as a rank other than the one that holds the lock."""

    @abstractmethod
    def writer(self, files: Sequence[OutputFile], progress: Progress, rank: int, rereads: bool = False) -> Writer:
        """If it `rereads`, the source of what an earlier run wrote is still read, for the source's checksums."""

    @abstractmethod
    def holds_work(self) -> bool:
        """Whether a later run of the job would have something to keep."""

    @abstractmethod
    def commit(self, files: Sequence[str], markers: Sequence[str], stale: Sequence[str]) -> None:
        """Make the written files the output, the markers last, and remove the `stale` ones."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this job's unfinished work and the hidden folder, if this process holds the lock."""

    @abstractmethod
    def release(self) -> None: ...


def places(output: Path) -> tuple[Path, ...]:
    """The places that the hidden folder can have: inside the output, and on a disk also beside it."""
    if in_bucket(output):
        return (output / STAGING,)
    fits = len(os.fsencode(f".{output.name}{STAGING}")) <= _NAME_BYTES
    return output / STAGING, output.parent / f".{output.name if fits else digest(output.name)}{STAGING}"


def is_sealed(output: Path) -> bool:
    """Whether a run had written all its files, and ended before it was done with them."""
    return sealed_job(output) is not None


def sealed_job(output: Path) -> str | None:
    return next((moves.job for folder in places(output) if (moves := Moves.read(folder / SEALED))), None)


def is_unfinished(output: Path) -> bool:
    """Whether a run that writes its files under their final names has begun here, and not come to its end."""
    return (output / STAGING / BEGUN).exists() and not is_sealed(output)


def is_being_replaced(output: Path) -> bool:
    """Whether a run has begun to put its files in the place of others, and not all have arrived."""
    return (output / STAGING / SEALED).exists() and any((output / STAGING).glob("*/*.part"))


def digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def is_being_written(output: Path) -> BridgeError:
    return OutputBusy(f"Another run is writing {output}. Wait for it, or choose another output.")

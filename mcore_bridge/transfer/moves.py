"""The records that a run keeps in its hidden folder, from which a later run finishes its work."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import parsing

FORMAT_VERSION = 1
State = list[Any] | None  # a file's size and version, or None if there is no file


@dataclass(frozen=True)
class Moves:
    """What a commit is to do. From the moment that this is stored, any later run completes it."""

    job: str
    files: Sequence[str] = ()
    markers: Sequence[str] = ()  # They tell a loader that the output is whole, so they come last.
    stale: Sequence[str] = ()  # the old files that go
    # Each file that it may replace or remove, as it was. Release 0.1.0 recorded none, and no version.
    old: dict[str, State] | None = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Moves | None":
        if (record := read_note(path, version_if_none=1)) is None:
            return None
        with parsing(path, "record of unfinished work"):
            return cls(record["job"], record["files"], record["markers"], record["stale"], record.get("old"))

    @property
    def note(self) -> bytes:
        return note_of(asdict(self))

    @property
    def coming(self) -> list[str]:
        return [*self.files, *self.markers]

    def files_and_markers(self, waiting: Sequence[str]) -> tuple[list[str], list[str]]:
        markers = set(self.markers)
        return [name for name in waiting if name not in markers], [name for name in waiting if name in markers]

    def have_lost_a_file(self, waiting: Sequence[str], target: Path) -> bool:
        """Whether someone has deleted a file that had arrived."""
        return not all((target / name).exists() for name in set(self.coming) - set(waiting))

    def changed_since(self, waiting: Sequence[str], state_of: Callable[[str], State]) -> list[str]:
        """The old files that are still to go, and are no longer as they were."""
        if not waiting or self.old is None:
            return []
        return [name for name in (*waiting, *self.stale) if state_of(name) not in (None, self.old.get(name))]


def note_of(record: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **record}).encode()


def read_record(path: Path) -> dict[str, Any] | None:
    """None if it is missing, or if a kill has cut it short, as it may on a mount."""
    with suppress(json.JSONDecodeError):
        return json.loads(path.read_bytes()) if path.exists() else None
    return None


def read_note(path: Path, version_if_none: int | None = None) -> dict[str, Any] | None:
    """A record that `note_of` made. One of another format version is refused."""
    record = read_record(path)
    if record is not None and (version := record.get("format_version", version_if_none)) != FORMAT_VERSION:
        raise BridgeError(
            f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. "
            "Upgrade mcore-bridge, or choose another output."
        )
    return record

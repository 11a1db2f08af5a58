"""An output, laid out to the byte before anything is written."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mcore_bridge.mapping.boxes import Box

# The most that one unit holds, and so the most that a resumed run does twice per thread.
UNIT_BYTES = 64 << 20

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Unit:
    """A box of a tensor, written in row-major order. Units are independent and can be redone."""

    name: str
    box: Box
    offset: int  # of the first element in the file
    nbytes: int
    # From the data's CRC-32, the bytes that stand directly before and after it.
    frame: Callable[[int], tuple[bytes, bytes]] | None = None


@dataclass(frozen=True)
class OutputFile:
    """A header and then its units with their frames, without gaps; or a copy of another file."""

    name: str  # relative to the output folder
    size: int
    header: bytes = b""
    units: Sequence[Unit] = ()
    copy_of: Path | None = None

    @classmethod
    def holding(cls, name: str, content: bytes) -> "OutputFile":
        return cls(name, len(content), content)

    @classmethod
    def copying(cls, name: str, path: Path) -> "OutputFile":
        return cls(name, path.stat().st_size, copy_of=path)


@dataclass(frozen=True)
class Output:
    files: Sequence[OutputFile]
    # The files by which a reader finds the checkpoint. They appear last, in this order.
    markers: Sequence[OutputFile]
    # Glob patterns for the weight files that an earlier output in the same folder would have.
    replaces: Sequence[str] = ()

    @property
    def all_files(self) -> list[OutputFile]:
        return [*self.files, *self.markers]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.all_files)


def pack(items: Iterable[tuple[Item, int]], limit: int, writers: int = 1) -> list[list[Item]]:
    """Consecutive groups of sized items, none above `limit` unless it is a single item.

    With several writers, each of which takes whole files, groups also end at each even share.
    """
    sized = list(items)
    share = max(sum(size for _, size in sized), 1) / writers
    groups: list[list[Item]] = []
    filled, position, owner = 0, 0, -1
    for item, size in sized:
        writer = min(int((position + size / 2) / share), writers - 1)
        if writer != owner or filled + size > limit:
            groups.append([])
            filled, owner = 0, writer
        groups[-1].append(item)
        filled += size
        position += size
    return groups

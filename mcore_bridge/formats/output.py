"""An output, laid out to the byte before anything is written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from mcore_bridge.mapping.boxes import Box, flat_range, volume
from mcore_bridge.mapping.store import TensorInfo

# Segments start at multiples of this, which is a multiple of every page and sector size in use.
ALIGNMENT = 64 << 10
# About the most that a thread writes twice when a run is resumed.
SEGMENT_BYTES = 32 << 20

Item = TypeVar("Item")


class Values(NamedTuple):
    """Some of a tensor's values, in row-major order."""

    name: str
    part: Box | range  # a box, or a range of the flattened tensor
    trailer: Callable[[int], bytes] | None = None  # from their CRC-32, the bytes that follow them

    @property
    def elements(self) -> int:
        return len(self.part) if isinstance(self.part, range) else volume(self.part)

    def blocks(self, info: TensorInfo) -> Iterator[Box]:
        boxes = flat_range(info.shape, self.part.start, self.part.stop) if isinstance(self.part, range) else [self.part]
        return (block for box in boxes for block in info.blocks(box))


@dataclass(frozen=True, slots=True)
class Zeros:
    size: int


Piece = bytes | Values | Zeros


@dataclass(slots=True)
class Segment:
    """A range of a file. Segments are written independently, and any can be written again."""

    offset: int
    size: int = 0
    pieces: list[Piece] = field(default_factory=list)
    is_late: bool = False  # It is cheaper to fill once all before it in its file have been.

    @property
    def end(self) -> int:
        return self.offset + self.size

    def add(self, piece: Piece, size: int) -> None:
        self.pieces.append(piece)
        self.size += size


@dataclass(frozen=True)
class OutputFile:
    """One file to write: weights in segments, a small content, or a copy of another file."""

    name: str  # relative to the output folder
    size: int
    content: bytes = b""
    segments: Sequence[Segment] = ()
    copy_of: Path | None = None

    @classmethod
    def holding(cls, name: str, content: bytes) -> "OutputFile":
        return cls(name, len(content), content)

    @classmethod
    def of_segments(cls, name: str, segments: Sequence[Segment]) -> "OutputFile":
        return cls(name, segments[-1].end, segments=segments)

    @classmethod
    def copying(cls, name: str, path: Path) -> "OutputFile":
        return cls(name, path.stat().st_size, copy_of=path)

    def in_memory(self) -> "OutputFile":
        """The same file, which no longer needs the one that it copies."""
        return self.holding(self.name, self.copy_of.read_bytes()) if self.copy_of else self


@dataclass(frozen=True)
class Output:
    files: Sequence[OutputFile]
    # The files by which a reader finds the checkpoint. They appear last, in this order.
    markers: Sequence[OutputFile]
    # Glob patterns for the weight files of an earlier output, if it is of no kind that `contents` knows.
    replaces: Sequence[str] = ()

    @property
    def all_files(self) -> list[OutputFile]:
        return [*self.files, *self.markers]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.all_files)


def append_tensor(segments: list[Segment], name: str, info: TensorInfo) -> None:
    """Its values go after the last segment's, and begin a new one at each multiple of `SEGMENT_BYTES`."""
    done, end, nbytes, itemsize = 0, segments[-1].end, info.nbytes, info.dtype.itemsize
    while done < nbytes:
        if end % SEGMENT_BYTES == 0:
            segments.append(Segment(end))
        size = min(nbytes - done, SEGMENT_BYTES - end % SEGMENT_BYTES)
        segments[-1].add(Values(name, range(done // itemsize, (done + size) // itemsize)), size)
        done, end = done + size, end + size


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

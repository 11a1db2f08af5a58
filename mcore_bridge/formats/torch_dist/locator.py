"""Finds a chunk's values inside its archive, when the chunk is first read."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.checksum import Checksum, Claim
from mcore_bridge.formats.chunks import Framed, Location
from mcore_bridge.formats.files import COPY_AGAIN
from mcore_bridge.formats.pickles import archive_reader
from mcore_bridge.formats.torch_dist.folders import METADATA
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.storage.reading import Extent, read_range

_DESCRIPTOR = struct.Struct("<4sI")
_MAX_HEADER_BYTES = 4096


class Span(NamedTuple):
    path: Path
    offset: int
    length: int


class Locator:
    """Finds where each chunk's values lie in its file.

    Chunks of one shape begin with the same bytes, so only the first of them needs parsing.
    """

    def __init__(self) -> None:
        self._headers: dict[tuple[TensorInfo, int], tuple[bytes, Shape]] = {}
        self._found: dict[Span, Location] = {}

    def locate(self, name: str, info: TensorInfo, span: Span) -> Location:
        if location := self._found.get(span):
            return location
        origin = f"A chunk of {name} in {span.path}"
        location = self._recognise(info, span, origin) or self._parse(info, span, origin)
        return self._found.setdefault(span, location)  # One for all threads, since it holds the running checksum.

    def expected(self, name: str, info: TensorInfo, span: Span) -> tuple[Location, Sequence[Extent]]:
        if span in self._found or (info, span.length) not in self._headers:
            return self.locate(name, info, span), ()
        header, strides = self._headers[info, span.length]
        start = span.offset + len(header)
        frame = (span.offset, start), (start + info.nbytes, span.offset + span.length)
        return Location(span.path, start, strides), [Extent(span.path, *part) for part in frame]

    def _recognise(self, info: TensorInfo, span: Span, origin: str) -> Location | None:
        if (info, span.length) not in self._headers:
            return None
        header, strides = self._headers[info, span.length]
        start = span.offset + len(header)
        if read_range(span.path, span.offset, len(header)) != header:
            return None
        trailer = read_range(span.path, start + info.nbytes, _DESCRIPTOR.size)
        signature, crc = _DESCRIPTOR.unpack(trailer.ljust(_DESCRIPTOR.size))
        if signature != b"PK\x07\x08":
            return None
        checksum = Checksum(Claim(span.path, start, info.nbytes, crc, origin)) if crc else None
        return Location(span.path, start, strides, checksum)

    def _parse(self, info: TensorInfo, span: Span, origin: str) -> Location:
        tensor = archive_reader.as_tensor(archive_reader.load(*span), origin)
        if tensor is None or tensor.info != info:
            found = tensor.info if tensor else "not a plain tensor"
            raise BridgeError(f"{origin} is {found}, but {METADATA} says {info}. {COPY_AGAIN}")
        size = tensor.location.offset - span.offset
        if tensor.fills_storage and size <= _MAX_HEADER_BYTES:
            header = read_range(span.path, span.offset, size)
            if b"/data.pkl" in header:  # Then these bytes alone tell the layout.
                self._headers[info, span.length] = header, tensor.location.strides
        if checksum := tensor.location.checksum:
            checksum.claim = checksum.claim._replace(origin=origin)
        return tensor.location


@dataclass(frozen=True, slots=True)
class Unlocated(Framed):
    """Stands for a chunk's location. There is one for each chunk, and a `partial` is much larger."""

    locator: Locator
    name: str
    info: TensorInfo
    span: Span

    def __call__(self) -> Location:
        return self.locator.locate(self.name, self.info, self.span)

    def expected(self) -> tuple[Location, Sequence[Extent]]:
        return self.locator.expected(self.name, self.info, self.span)

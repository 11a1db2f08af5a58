"""Where each tensor lies in one of MindSpore's weight files, a `.ckpt` or a safetensors file."""

import itertools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.chunks import Chunk, ChunkStore, Location, row_major
from mcore_bridge.formats.files import COPY_AGAIN, checked_shape, parsing, refuse_lfs_pointer, size_of
from mcore_bridge.formats.mindspore import wire
from mcore_bridge.mapping.boxes import Shape, flat_range, volume
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.store import BLOCK_BYTES, TensorInfo
from mcore_bridge.storage.reading import OpenFile, opened, read_range

CKPT, SAFETENSORS = ".ckpt", ".safetensors"

_FLOATS = ("Float16", "Float32", "Float64", "BFloat16")
_INTEGERS = tuple(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
_DTYPES = {name: DTYPES[name.lower()] for name in (*_FLOATS, *_INTEGERS, "Bool")}
_TEXT = "str"
_CRC_MARK, _TRAILER_BYTES = b"crc_num", 17
# A tensor takes one record for each 512 MiB.
_MAX_RECORDS = 4096
_MAX_TENSORS = 1 << 18


class FileCrc:
    """The checksum of a whole file.

    A `.ckpt` has one CRC-32 for all of it, so the check is a pass of its own, before the first value is used.
    """

    def __init__(self, path: Path, size: int, expected: int) -> None:
        self._path, self._size, self._expected = path, size, expected
        self._actual: int | None = None
        self._lock = threading.Lock()

    def checked(self, location: Location) -> Location:
        with self._lock:
            if self._actual is None:
                crc = 0
                with self._path.open("rb") as file:
                    for start in range(0, self._size, BLOCK_BYTES):
                        crc = crc32(file.read(min(BLOCK_BYTES, self._size - start)), crc)
                self._actual = crc
        if self._actual != self._expected:
            raise BridgeError(f"{self._path} is damaged: it does not have the CRC-32 saved in it. {COPY_AGAIN}")
        return location


class Saved(NamedTuple):
    """A tensor, or a rank's slice of one, whose bytes in row-major order are these runs of a file."""

    info: TensorInfo
    path: Path
    runs: tuple[range, ...]
    crc: FileCrc | None = None

    def chunks(self, corner: Shape | None = None) -> Iterator[Chunk]:
        """Its chunks, as a part of a tensor in which it starts at `corner`."""
        shape, itemsize = self.info.shape, self.info.dtype.itemsize
        corner = corner or (0,) * len(shape)
        done = 0
        for run in self.runs:
            offset = run.start
            for box in flat_range(shape, done, done + len(run) // itemsize):
                location = Location(self.path, offset, row_major(shape))
                moved = tuple(range(axis.start + at, axis.stop + at) for axis, at in zip(box, corner, strict=True))
                yield moved, partial(self.crc.checked, location) if self.crc else location
                offset += volume(box) * itemsize
            done += len(run) // itemsize

    def head(self, size: int) -> bytes:
        """At most this many of its first bytes."""
        return b"".join(read_range(self.path, run.start, min(size, len(run))) for run in self.runs[:1])


@dataclass
class WeightFile:
    path: Path
    tensors: dict[str, Saved] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)  # the names of entries that are strings


def read_weight_file(path: Path) -> WeightFile:
    if path.suffix != SAFETENSORS:
        return _read_ckpt(path)
    file = WeightFile(path)
    for name, (info, location) in safetensors.read_header(path).items():
        file.tensors[name] = Saved(info, path, (range(location.offset, location.offset + info.nbytes),))
    return file


def store_of(tensors: Mapping[str, Saved], origin: object) -> ChunkStore:
    infos = {name: saved.info for name, saved in tensors.items()}
    return ChunkStore(infos, {name: list(saved.chunks()) for name, saved in tensors.items()}, origin)


@dataclass(frozen=True)
class _FileBytes:
    file: OpenFile

    def __getitem__(self, span: slice, /) -> bytes:
        return self.file.read(span.start, span.stop - span.start)


class _Record(NamedTuple):
    name: str
    kind: str
    dims: Shape
    content: range


def _read_ckpt(path: Path) -> WeightFile:
    size = size_of(path)
    refuse_lfs_pointer(path)
    file = WeightFile(path)
    with parsing(path, "unencrypted MindSpore checkpoint"):
        data = _FileBytes(opened(path))
        crc = None
        trailer = data[max(size - _TRAILER_BYTES, 0) : size]
        if len(trailer) == _TRAILER_BYTES and trailer.startswith(_CRC_MARK):
            size -= _TRAILER_BYTES
            crc = FileCrc(path, size, int.from_bytes(trailer.removeprefix(_CRC_MARK), "big"))
        records = (_read_record(data, value, path) for _, value in wire.fields(data, range(size), [1]))
        seen: set[str] = set()
        for name, group in itertools.groupby(records, key=lambda record: record.name):
            parts = list(itertools.islice(group, _MAX_RECORDS + 1))
            if name in seen or len(parts) > _MAX_RECORDS:
                raise ValueError(f"{name} is there more than once")
            if name == "__metadata__":
                raise ValueError(f"{name} is a name that safetensors reserves")
            if len(seen) == _MAX_TENSORS:
                raise ValueError(f"it has more than {_MAX_TENSORS:,} tensors")
            seen.add(name)
            if parts[0].kind == _TEXT:
                file.texts.append(name)
            else:
                file.tensors[name] = Saved(_describe(parts, path), path, tuple(part.content for part in parts), crc)
        if not seen:
            raise ValueError("it is empty")
    return file


def _read_record(data: wire.Bytes, message: wire.Value, path: Path) -> _Record:
    entry = wire.record(data, message, once=(1, 2, 3))
    name = wire.name_of(data, wire.only(entry[1]))
    if entry[3]:
        raise BridgeError(f"{path}: {name} is a MapParameter, which is not supported. Save the model without it.")
    tensor = wire.record(data, wire.only(entry[2]), once=(2, 3), repeated=[1])
    dims = checked_shape(wire.numbers_of(data, tensor[1]))
    return _Record(name, wire.name_of(data, wire.only(tensor[2])), dims, wire.span_of(wire.only(tensor[3])))


def _describe(parts: list[_Record], path: Path) -> TensorInfo:
    name, kind, dims, _ = parts[0]
    if kind not in _DTYPES:
        raise BridgeError(f"{path}: {name} has the dtype {kind!r}, which is not supported. Use unquantised weights.")
    dtype, size = _DTYPES[kind], sum(len(part.content) for part in parts)
    # Older versions give a scalar the dims [0].
    info = TensorInfo(() if dims == (0,) and size else dims, dtype)
    if any((part.kind, part.dims) != (kind, dims) or len(part.content) % dtype.itemsize for part in parts):
        raise ValueError(f"the parts of {name} do not fit together")
    if size != info.nbytes:
        raise ValueError(f"{name} has {size:,} bytes, which is not {info}")
    return info

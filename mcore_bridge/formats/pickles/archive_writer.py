"""Writes what `torch.load` reads. `zipfile` cannot: it needs the data before it tells any offset."""

import math
import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mcore_bridge.formats.chunks import row_major
from mcore_bridge.formats.pickles.emit import Call, Global, Persistent, dumps
from mcore_bridge.mapping.store import TensorInfo

_ALIGNMENT = 64  # torch's, so that a storage can be mapped
_ZIP_VERSION, _FIRST_DOS_DATE = 20, 0x21

_Member = tuple[str, int, int]  # name, size, CRC-32


def saved(value: Any) -> bytes:
    """What `torch.save` writes for a value without tensors."""
    return b"".join(_frame(dumps(value), None))


class TensorFrame:
    """The bytes around a tensor's data that make an archive of it. Their length is known in advance."""

    def __init__(self, info: TensorInfo) -> None:
        self._pickle, self._nbytes = dumps(_tensor(info)), info.nbytes
        self.before, self.after = map(len, self(0))

    def __call__(self, crc: int) -> tuple[bytes, bytes]:
        return _frame(self._pickle, ("data/0", self._nbytes, crc))


tensor_frame = lru_cache(maxsize=256)(TensorFrame)


def _tensor(info: TensorInfo) -> Call:
    dtype = info.dtype
    view = (0, info.shape, row_major(info.shape), False, Call(Global("collections", "OrderedDict"), ()))
    if dtype.storage:
        storage = Persistent(("storage", Global("torch", dtype.storage), "0", "cpu", math.prod(info.shape)))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), "0", "cpu", info.nbytes))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, Global("torch", dtype.name)))


def _frame(pickled: bytes, data: _Member | None) -> tuple[bytes, bytes]:
    """A zip file without the contents of its last member, `data`."""
    before = b""
    placed: list[tuple[_Member, int]] = []
    for name, content in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
        placed.append(((name, len(content), zlib.crc32(content)), len(before)))
        before += _local_header(*placed[-1]) + content
    if data:
        placed.append((data, len(before)))
        before += _local_header(*placed[-1])
    return before, _directory(placed, len(before) + (data[1] if data else 0))


def _fields(member: _Member, extra: int) -> tuple[bytes, bytes]:
    """The part that a member's two headers share, and its full name."""
    name, size, crc = member
    path = f"archive/{name}".encode()
    return struct.pack("<5H3I2H", _ZIP_VERSION, 0, 0, 0, _FIRST_DOS_DATE, crc, size, size, len(path), extra), path


def _local_header(member: _Member, offset: int) -> bytes:
    fields, path = _fields(member, 0)
    padding = -(offset + 4 + len(fields) + len(path) + 4) % _ALIGNMENT
    extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    return b"PK\x03\x04" + _fields(member, len(extra))[0] + path + extra


def _directory(placed: Sequence[tuple[_Member, int]], start: int) -> bytes:
    entries = b""
    for member, offset in placed:
        fields, path = _fields(member, 0)
        entries += b"PK\x01\x02" + struct.pack("<H", _ZIP_VERSION) + fields
        entries += struct.pack("<3H2I", 0, 0, 0, 0, offset) + path
    count = len(placed)
    return entries + b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, count, count, len(entries), start, 0)

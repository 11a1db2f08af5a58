"""Writes what `torch.load` reads. `zipfile` cannot: it needs the data before it tells any offset."""

import math
import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mcore_bridge.formats.chunks import row_major
from mcore_bridge.formats.pickles.emit import Call, Global, Persistent, dumps
from mcore_bridge.mapping.store import TensorInfo

_ALIGNMENT = 64  # torch's, so that a storage can be mapped
_ZIP_VERSION, _FIRST_DOS_DATE = 20, 0x21
_CHECKSUM_FOLLOWS = 0x08


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    crc: int
    flags: int = 0


def saved(value: Any) -> bytes:
    """What `torch.save` writes for a value without tensors."""
    body, members = _small_members(dumps(value))
    return body + _directory(members, len(body))


class TensorFrame:
    """The bytes around a tensor's values that make an archive of them."""

    def __init__(self, info: TensorInfo) -> None:
        body, self._members = _small_members(dumps(_tensor(info)))
        self._data = _Member("data/0", len(body), info.nbytes, 0, _CHECKSUM_FOLLOWS)
        self.header = body + _local_header(self._data._replace(size=0))
        self.archive_size = len(self.header) + info.nbytes + len(self.trailer(0))

    def trailer(self, crc: int) -> bytes:
        data = self._data._replace(crc=crc)
        descriptor = b"PK\x07\x08" + struct.pack("<3I", crc, data.size, data.size)
        return descriptor + _directory([*self._members, data], len(self.header) + data.size + len(descriptor))


tensor_frame = lru_cache(maxsize=256)(TensorFrame)


def _tensor(info: TensorInfo) -> Call:
    dtype = info.dtype
    view = (0, info.shape, row_major(info.shape), False, Call(Global("collections", "OrderedDict"), ()))
    if dtype.storage:
        storage = Persistent(("storage", Global("torch", dtype.storage), "0", "cpu", math.prod(info.shape)))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), "0", "cpu", info.nbytes))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, Global("torch", dtype.name)))


def _small_members(pickled: bytes) -> tuple[bytes, list[_Member]]:
    body, members = b"", []
    for name, content in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
        members.append(_Member(name, len(body), len(content), zlib.crc32(content)))
        body += _local_header(members[-1]) + content
    return body, members


def _fields(member: _Member, extra: int) -> tuple[bytes, bytes]:
    """The part that a member's two headers share, and its full name."""
    path = f"archive/{member.name}".encode()
    kind = struct.pack("<5H", _ZIP_VERSION, member.flags, 0, 0, _FIRST_DOS_DATE)
    return kind + struct.pack("<3I2H", member.crc, member.size, member.size, len(path), extra), path


def _local_header(member: _Member) -> bytes:
    fields, path = _fields(member, 0)
    padding = -(member.offset + 4 + len(fields) + len(path) + 4) % _ALIGNMENT
    extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    return b"PK\x03\x04" + _fields(member, len(extra))[0] + path + extra


def _directory(members: Sequence[_Member], start: int) -> bytes:
    entries = b""
    for member in members:
        fields, path = _fields(member, 0)
        entries += b"PK\x01\x02" + struct.pack("<H", _ZIP_VERSION) + fields
        entries += struct.pack("<3H2I", 0, 0, 0, 0, member.offset) + path
    count = len(members)
    return entries + b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, count, count, len(entries), start, 0)

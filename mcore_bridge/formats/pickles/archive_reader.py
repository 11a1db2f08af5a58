"""Reads what `torch.save` wrote: the pickle, and where each tensor's bytes are."""

import io
import struct
import zipfile
import zlib
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.checksum import Checksum, Claim
from mcore_bridge.formats.chunks import Location
from mcore_bridge.formats.files import checked_shape, parsing, refuse_lfs_pointer, size_of
from mcore_bridge.formats.pickles import inert
from mcore_bridge.mapping.dtypes import DTYPES, DType
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.storage.reading import Extent, fetched_ahead, kept_open, read_range
from mcore_bridge.storage.remote import is_remote

MAX_PICKLE_BYTES = 2 << 30
MAX_DIRECTORY_BYTES = 32 << 20  # about half a million tensors

_FEW_MEMBERS = 12
_STORAGE_DTYPES = {f"torch.{dtype.storage}": dtype for dtype in DTYPES.values() if dtype.storage}
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class StoredTensor(NamedTuple):
    info: TensorInfo
    location: Location
    fills_storage: bool  # False for a view into something larger


class _Storage(NamedTuple):
    kind: str  # torch's storage class
    path: Path
    offset: int
    nbytes: int
    checksum: Checksum | None  # one for all views of it; None if torch was told not to compute it


class _Part(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, path: Path, start: int, length: int) -> None:
        self._path, self._start, self._length, self._at = path, start, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._length)[whence]
        if at < 0:
            raise OSError("seek before the start of the archive")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1, limit: int = MAX_DIRECTORY_BYTES) -> bytes:
        left = max(self._length - self._at, 0)
        size = left if size < 0 else min(size, left)
        if size > limit:
            raise ValueError(f"its directory or its pickle is past the limit of {limit:,} bytes")
        data = read_range(self._path, self._start + self._at, size)
        self._at += len(data)
        return data


def load(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The saved value, in which every object is inert. `as_tensor` tells where a tensor of it lies."""
    origin = f"{path} (at byte {start:,})" if length is not None else str(path)
    if length is None:
        length = size_of(path)
        refuse_lfs_pointer(path)
    with kept_open(), parsing(origin, "torch.save archive"), ExitStack() as stack:
        part = _Part(path, start, length)
        archive = zipfile.ZipFile(part)
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            raise BridgeError(f"{origin} is compressed, which torch never does. Save it again with torch.")
        if is_remote(path) and len(members) > _FEW_MEMBERS:  # Each member's header would be a request of its own.
            offsets = (start + member.header_offset for member in members.values())
            stack.enter_context(fetched_ahead(Extent(path, at, at + _LOCAL_HEADER.size) for at in offsets))

        def data_offset(member: zipfile.ZipInfo) -> int:
            part.seek(member.header_offset)
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(part.read(_LOCAL_HEADER.size))
            offset = part.tell() + name_length + extra_length
            if signature != b"PK\x03\x04" or offset + member.file_size > length:
                raise ValueError(f"the member {member.filename} is damaged")
            return offset

        @cache
        def located(kind: str, key: object) -> _Storage:
            member = members[f"data/{key}"]
            claim = Claim(path, start + data_offset(member), member.file_size, member.CRC, origin)
            return _Storage(kind, path, claim.start, claim.size, Checksum(claim) if claim.crc else None)

        def storage(reference: Any) -> _Storage:
            _, kind, key, *_ = reference
            return located(kind.named, key)

        def read(member: zipfile.ZipInfo) -> bytes:
            """The bytes of one member. `archive.read` would refuse the zero CRCs that torch can be told to write."""
            part.seek(data_offset(member))
            data = part.read(member.file_size, MAX_PICKLE_BYTES)
            if member.CRC not in (0, zlib.crc32(data)):
                raise ValueError(f"{member.filename} does not have the CRC-32 saved with it")
            return data

        if "byteorder" in members and read(members["byteorder"]) != b"little":
            raise BridgeError(f"{origin} was saved on a big-endian machine, which is not supported.")
        return inert.loads(read(members["data.pkl"]), origin, storage)


def as_tensor(value: Any, origin: object) -> StoredTensor | None:
    """The tensor that an unpickled value stands for, or None if it is no tensor."""
    if not isinstance(value, inert.Inert):
        return None
    with parsing(origin, "saved tensor"):
        builder, args = value.named, value.args
        if builder == "torch._tensor._rebuild_from_type_v2":
            builder, args = args[0].named, args[2]
        if builder.startswith("torch._utils._rebuild_parameter"):
            return as_tensor(args[0], origin)
        if builder not in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            return None
        if not isinstance(args[0], _Storage):
            raise ValueError("it has no storage")
        storage, first, shape, strides = args[0], args[1], checked_shape(args[2]), checked_shape(args[3])
        dtype = dtype_named(args[6]) if builder.endswith("v3") else _STORAGE_DTYPES[storage.kind]
        last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if type(first) is not int or first < 0 or (all(shape) and (last + 1) * dtype.itemsize > storage.nbytes):
            raise ValueError("it reaches past its storage")
        info = TensorInfo(shape, dtype)
        location = Location(storage.path, storage.offset + first * dtype.itemsize, strides, storage.checksum)
        return StoredTensor(info, location, info.nbytes == storage.nbytes)


def dtype_named(value: Any) -> DType:
    """The dtype for a pickled `torch.dtype`."""
    return DTYPES[value.named.removeprefix("torch.")]

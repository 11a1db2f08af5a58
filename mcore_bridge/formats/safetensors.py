"""Where each tensor lies in a safetensors file. The library reads tensors, but does not tell offsets."""

import json
import struct
from collections.abc import Container, Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, deserialize

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.chunks import ChunkStore, Location, row_major
from mcore_bridge.formats.files import (
    COPY_AGAIN,
    MAX_JSON_BYTES,
    checked_shape,
    parse_json,
    parsing,
    refuse_lfs_pointer,
    require_size,
)
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.output import OutputFile, Segment, append_tensor
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.store import TensorInfo

_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values()}
_LENGTH = struct.Struct("<Q")

Entries = dict[str, tuple[TensorInfo, Location]]


@parsed_once
def read_header(path: Path) -> Entries:
    require_size(path, _LENGTH.size)
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        if length > MAX_JSON_BYTES:
            raise BridgeError(
                f"{path} claims a header of {length:,} bytes, past the limit of {MAX_JSON_BYTES:,}. "
                f"It is damaged or not a safetensors file. {COPY_AGAIN}"
            )
        start = _LENGTH.size + length
        require_size(path, start)
        text = file.read(length)
    header = parse_json(text, f"The header of {path}")
    header.pop("__metadata__", None)
    entries: Entries = {}
    end = 0
    with parsing(path, "safetensors file"):
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            name.encode()  # JSON can hold half of a surrogate pair, which no file can be written with.
            info = _info_of(entry, f"{path}: {name}")
            if entry["data_offsets"] != [end, end + info.nbytes]:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            entries[name] = info, Location(path, start + end, row_major(info.shape))
            end += info.nbytes
    require_size(path, start + end)
    if (surplus := path.stat().st_size - start - end) > 0:
        raise BridgeError(
            f"{path} has {surplus:,} bytes after its last tensor, so safetensors refuses it. {COPY_AGAIN}"
        )
    if (objection := _objection_to(text)) not in (None, _objection_to_sound_header()):
        raise BridgeError(f"safetensors refuses the header of {path} ({objection}). {COPY_AGAIN}")
    return entries


def _info_of(entry: Mapping[str, Any], origin: str) -> TensorInfo:
    """A header entry's shape and dtype. safetensors counts values. We count elements, as torch does."""
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise BridgeError(f"{origin} has the dtype {entry['dtype']!r}, which is not supported.")
    shape = checked_shape(entry["shape"])
    if dtype.packed == 1:
        return TensorInfo(shape, dtype)
    if not shape or shape[-1] % dtype.packed:
        raise BridgeError(f"{origin} is {dtype.safetensors} with rows that end inside a byte, which is not supported.")
    return TensorInfo((*shape[:-1], shape[-1] // dtype.packed), dtype)


def _objection_to(header: bytes) -> str | None:
    """The library's own verdict. It is not given the file, which it would map into memory."""
    try:
        deserialize(_LENGTH.pack(len(header)) + header)
    except SafetensorError as error:
        return str(error)
    return None


@cache
def _objection_to_sound_header() -> str | None:
    """What the library says of a sound header alone: that the tensors' bytes are missing, which it checks last."""
    return _objection_to(b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}')


def store_of(entries: Entries, origin: object) -> ChunkStore:
    tensors = {name: info for name, (info, _) in entries.items()}
    chunks = {name: [(whole(info.shape), location)] for name, (info, location) in entries.items()}
    return ChunkStore(tensors, chunks, origin)


def lay_out(
    file_name: str,
    tensors: Mapping[str, TensorInfo],
    metadata: Mapping[str, str] | None = None,
    late: Container[str] = (),
) -> OutputFile:
    """The `late` tensors are by-products of the others, and so come as near to the end as they can."""
    # Wide dtypes first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    if last := [item for item in ordered if item[0] in late]:
        early = [item for item in ordered if item[0] not in late]
        ends = enumerate(accumulate((info.nbytes for _, info in early), initial=0))
        count = max(count for count, end in ends if end % last[0][1].dtype.itemsize == 0)
        ordered = [*early[:count], *last, *early[count:]]
    table: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name, info in ordered:
        shape = (*info.shape[:-1], *(size * info.dtype.packed for size in info.shape[-1:]))
        table[name] = {"dtype": info.dtype.safetensors, "shape": shape, "data_offsets": [end, end + info.nbytes]}
        end += info.nbytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = _LENGTH.pack(len(text)) + text
    segments = [Segment(0, len(header), [header])]
    for name, info in ordered:
        append_tensor(segments, name, info)
        segments[-1].is_late |= name in late
    return OutputFile.of_segments(file_name, segments)

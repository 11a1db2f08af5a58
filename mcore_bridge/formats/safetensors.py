"""Where each tensor lies in a safetensors file. The library reads tensors, but does not tell offsets."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path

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
from mcore_bridge.formats.output import SEGMENT_BYTES, OutputFile, Segment, Values
from mcore_bridge.mapping.boxes import flat_range, whole
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.store import TensorInfo

_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values()}
_LENGTH = struct.Struct("<Q")

Entries = dict[str, tuple[TensorInfo, Location]]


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
        header = parse_json(file.read(length), f"The header of {path}")
    header.pop("__metadata__", None)
    entries: Entries = {}
    end = 0
    with parsing(path, "safetensors file"):
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            name.encode()  # JSON can hold half of a surrogate pair, which no file can be written with.
            if entry["dtype"] not in _DTYPES:
                raise BridgeError(f"{path}: {name} has the dtype {entry['dtype']!r}, which is not supported.")
            info = TensorInfo(checked_shape(entry["shape"]), _DTYPES[entry["dtype"]])
            if entry["data_offsets"] != [end, end + info.nbytes]:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            entries[name] = info, Location(path, start + end, row_major(info.shape))
            end += info.nbytes
    require_size(path, start + end)
    return entries


def store_of(entries: Entries, origin: object) -> ChunkStore:
    tensors = {name: info for name, (info, _) in entries.items()}
    chunks = {name: [(whole(info.shape), location)] for name, (info, location) in entries.items()}
    return ChunkStore(tensors, chunks, origin)


def lay_out(file_name: str, tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str] | None = None) -> OutputFile:
    # Wide dtypes first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    table: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name, info in ordered:
        table[name] = {"dtype": info.dtype.safetensors, "shape": info.shape, "data_offsets": [end, end + info.nbytes]}
        end += info.nbytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = _LENGTH.pack(len(text)) + text
    segments = [Segment(0, len(header), [header])]
    end = len(header)
    for name, info in ordered:
        done, nbytes, itemsize = 0, info.nbytes, info.dtype.itemsize
        while done < nbytes:
            if end % SEGMENT_BYTES == 0:
                segments.append(Segment(end))
            size = min(nbytes - done, SEGMENT_BYTES - end % SEGMENT_BYTES)
            boxes = flat_range(info.shape, done // itemsize, (done + size) // itemsize)
            segments[-1].pieces += [Values(name, box) for box in boxes]
            segments[-1].size += size
            done, end = done + size, end + size
    return OutputFile.of_segments(file_name, segments)

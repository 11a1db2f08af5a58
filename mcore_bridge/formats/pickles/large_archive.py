"""Lays out what `torch.save` writes for a value that holds tensors of any number and size.

It has no checksums, which torch can leave out too. So all else is known beforehand, and any part can be written alone.
"""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

from mcore_bridge.formats.chunks import row_major
from mcore_bridge.formats.output import OutputFile, Segment, append_tensor
from mcore_bridge.formats.pickles.emit import Call, Global, Persistent, dumps
from mcore_bridge.mapping.store import TensorInfo

_ALIGNMENT, _ZIP64_VERSION, _FIRST_DOS_DATE, _IN_THE_EXTRA = 64, 45, 0x21, 0xFFFFFFFF


def lay_out(file_name: str, tensors: Mapping[str, TensorInfo], build: Callable[[dict[str, Call]], Any]) -> OutputFile:
    """`build` makes the saved value from a stand-in for each of the store's `tensors`."""
    value = build({name: _tensor(str(number), info) for number, (name, info) in enumerate(tensors.items())})
    small = {"data.pkl": dumps(value), "byteorder": b"little", "version": b"3\n"}
    sizes = {
        **{name: len(data) for name, data in small.items()},
        **{f"data/{n}": i.nbytes for n, i in enumerate(tensors.values())},
    }
    segments, directory, names = [Segment(0)], b"", iter(tensors)
    for member, size in sizes.items():
        path, offset = f"archive/{member}".encode(), segments[-1].end
        fields = struct.pack(
            "<5H3IH", _ZIP64_VERSION, 0, 0, 0, _FIRST_DOS_DATE, 0, _IN_THE_EXTRA, _IN_THE_EXTRA, len(path)
        )
        extra = struct.pack("<2H2Q", 1, 16, size, size)
        padding = -(offset + 6 + len(fields) + len(path) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        header = b"PK\x03\x04" + fields + struct.pack("<H", len(extra)) + path + extra + small.get(member, b"")
        segments[-1].add(header, len(header))
        if member not in small:
            append_tensor(segments, name := next(names), tensors[name])
        directory += b"PK\x01\x02" + struct.pack("<H", _ZIP64_VERSION) + fields
        directory += (
            struct.pack("<4H2I", 28, 0, 0, 0, 0, _IN_THE_EXTRA) + path + struct.pack("<2H3Q", 1, 24, size, size, offset)
        )
    start, count = segments[-1].end, len(sizes)
    end = b"PK\x06\x06" + struct.pack(
        "<Q2H2I4Q", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, len(directory), start
    )
    end += b"PK\x06\x07" + struct.pack("<IQI", 0, start + len(directory), 1)
    end += b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, _IN_THE_EXTRA, _IN_THE_EXTRA, 0)
    segments[-1].add(directory + end, len(directory + end))
    return OutputFile.of_segments(file_name, segments)


def _tensor(key: str, info: TensorInfo) -> Call:
    storage = Persistent(("storage", Global("torch", str(info.dtype.storage)), key, "cpu", math.prod(info.shape)))
    view = (0, info.shape, row_major(info.shape), False, Call(Global("collections", "OrderedDict"), ()))
    return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))

"""Lays out a torch_dist checkpoint, naming only classes that torch itself has."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.output import ALIGNMENT, SEGMENT_BYTES, Output, OutputFile, Segment, Values, Zeros, pack
from mcore_bridge.formats.pickles.archive_writer import saved, tensor_frame
from mcore_bridge.formats.pickles.emit import Call, Global, Instance, dumps
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA, TRACKER, iteration_name
from mcore_bridge.mapping.boxes import Box, shape_of, split, volume
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import TensorInfo

# ms-swift cannot parse `release`, and some versions of Megatron-LM reject 0.
ITERATION = 1
# torch's loader reads a whole chunk to take any slice of it.
CHUNK_BYTES = 64 << 20

_DCP = "torch.distributed.checkpoint"
_SIZE = Global("torch", "Size")
_INDEX = Global(f"{_DCP}.metadata", "MetadataIndex")
_CHUNK = Global(f"{_DCP}.metadata", "ChunkStorageMetadata")
_STORAGE = Global(f"{_DCP}.filesystem", "_StorageInfo")
BACKEND_VERSIONS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def lay_out(
    tensors: Mapping[str, TensorInfo],
    parameters: Iterable[Window],
    empty_objects: Iterable[str],
    common: Mapping[str, Any],
    companions: Sequence[OutputFile],
    max_shard_size: int,
    writers: int = 1,
) -> Output:
    """Each of the `parameters` gets chunks of its own, as when Megatron saves."""
    folder = iteration_name(ITERATION)
    pieces = (
        ((window.name, box), volume(box) * tensors[window.name].dtype.itemsize)
        for window in parameters
        for box in split(window.box, CHUNK_BYTES // tensors[window.name].dtype.itemsize)
    )
    index = _Index()
    files = []
    for number, group in enumerate(pack(pieces, max_shard_size, writers)):
        file_name = f"__{number}_0.distcp"
        segments = [Segment(0)]
        if number == 0:  # All empty objects are the same bytes, so they are stored once.
            empty = saved([None])
            segments[0].add(empty, len(empty))
            for key in empty_objects:
                index.add_object(key, file_name, len(empty))
        for name, box in group:
            frame = tensor_frame(TensorInfo(shape_of(box), tensors[name].dtype))
            segment = _open_segment(segments)
            index.add_chunk(name, box, file_name, segment.end, frame.archive_size)
            segment.add(frame.header, len(frame.header))
            segment.add(Values(name, box, frame.trailer), frame.archive_size - len(frame.header))
        files.append(OutputFile.of_segments(f"{folder}/{file_name}", segments))
    state = {**common, "args": Instance(Global("argparse", "Namespace"), common["args"]), "iteration": ITERATION}
    files.append(OutputFile.holding(f"{folder}/{COMMON}", saved(state)))
    markers = [
        OutputFile.holding(f"{folder}/{METADATA}", index.pickled(tensors)),
        OutputFile.holding(f"{folder}/{BACKENDS}", json_bytes(BACKEND_VERSIONS)),
        OutputFile.holding(TRACKER, str(ITERATION).encode()),
    ]
    return Output([*files, *companions], markers)


def _open_segment(segments: list[Segment]) -> Segment:
    """A chunk lies in one segment, since its trailer needs the checksum of all its values."""
    last = segments[-1]
    if last.size >= SEGMENT_BYTES:
        gap = -last.end % ALIGNMENT
        last.add(Zeros(gap), gap)
        segments.append(Segment(last.end))
    return segments[-1]


class _Index:
    """What `.metadata` holds."""

    def __init__(self) -> None:
        self._chunks: dict[str, list[Instance]] = defaultdict(list)
        self._objects: dict[str, Instance] = {}
        self._storage: dict[Instance, Instance] = {}

    def add_chunk(self, name: str, box: Box, file_name: str, offset: int, length: int) -> None:
        offsets = Call(_SIZE, (tuple(axis.start for axis in box),))
        key = {"fqn": name, "offset": offsets, "index": len(self._chunks[name])}
        self._chunks[name].append(Instance(_CHUNK, {"offsets": offsets, "sizes": Call(_SIZE, (shape_of(box),))}))
        self._store(key, file_name, offset, length)

    def add_object(self, name: str, file_name: str, length: int) -> None:
        self._objects[name] = _record("BytesStorageMetadata")
        self._store({"fqn": name}, file_name, 0, length)

    def _store(self, key: dict[str, Any], file_name: str, offset: int, length: int) -> None:
        place = {"relative_path": file_name, "offset": offset, "length": length}
        self._storage[Instance(_INDEX, key)] = Instance(_STORAGE, place)

    def pickled(self, tensors: Mapping[str, TensorInfo]) -> bytes:
        entries = {
            name: _record(
                "TensorStorageMetadata",
                properties=_properties(info.dtype),
                size=Call(_SIZE, (info.shape,)),
                chunks=self._chunks[name],
            )
            for name, info in tensors.items()
        }
        return dumps(
            _record(
                "Metadata",
                state_dict_metadata=entries | self._objects,
                planner_data=None,
                storage_data=self._storage,
                storage_meta=None,
                version="1.0.0",
            )
        )


def _record(cls: str, **fields: Any) -> Instance:
    return Instance(Global(f"{_DCP}.metadata", cls), fields or None)


def _properties(dtype: DType) -> Instance:
    layout = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    state = (Global("torch", dtype.name), layout, False, contiguous, False)
    return Instance(Global(f"{_DCP}.metadata", "TensorProperties"), state)

"""Lays out a torch_dist checkpoint, naming only classes that torch itself has."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.output import ALIGNMENT, SEGMENT_BYTES, Output, OutputFile, Segment, Values, Zeros, pack
from mcore_bridge.formats.pickles.archive_writer import saved, tensor_frame
from mcore_bridge.formats.pickles.emit import Call, Global, Instance, LazyDict, LazyList, dumps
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


class Stored(NamedTuple):
    name: str
    box: Box | None  # None for an object
    file_name: str
    offset: int
    length: int


def lay_out(
    tensors: Mapping[str, TensorInfo],
    parameters: Iterable[Window],
    empty_objects: Iterable[str],
    common: Mapping[str, Any],
    companions: Sequence[OutputFile],
    max_shard_size: int,
    writers: int = 1,
    iteration: int = ITERATION,
    aliases: Mapping[str, str] | None = None,
) -> Output:
    """Each of the `parameters` gets chunks of its own, as when Megatron saves. `aliases` are further names."""
    folder, boxes = iteration_name(iteration), ((window.name, window.box) for window in parameters)
    weights, chunks = chunk_files(tensors, boxes, empty_objects, "__{}_0.distcp", max_shard_size, writers)
    if aliases:
        second = {name: alias for alias, name in aliases.items()}
        chunks += [chunk._replace(name=second[chunk.name]) for chunk in chunks if chunk.name in second]
        tensors = {**tensors, **{alias: tensors[name] for alias, name in aliases.items()}}
    index, markers = index_files(tensors, chunks, common, iteration)
    files, markers = ([replace(f, name=f"{folder}/{f.name}") for f in own] for own in ([*weights, *index], markers))
    return Output([*files, *companions], [*markers, OutputFile.holding(TRACKER, str(iteration).encode())])


def chunk_files(
    tensors: Mapping[str, TensorInfo],
    boxes: Iterable[tuple[str, Box]],
    empty_objects: Iterable[str],
    pattern: str,
    max_shard_size: int,
    writers: int = 1,
) -> tuple[list[OutputFile], list[Stored]]:
    """The files that hold these boxes, and where each lies in them. A file's name is `pattern` with its number."""
    pieces = (
        ((name, part), volume(part) * tensors[name].dtype.itemsize)
        for name, box in boxes
        for part in split(box, CHUNK_BYTES // tensors[name].dtype.itemsize)
    )
    files: list[OutputFile] = []
    chunks: list[Stored] = []
    for number, group in enumerate(pack(pieces, max_shard_size, writers)):
        file_name, segments = pattern.format(number), [Segment(0)]
        if number == 0:  # All empty objects are the same bytes, so they are stored once.
            empty = saved([None])
            segments[0].add(empty, len(empty))
            chunks += (Stored(key, None, file_name, 0, len(empty)) for key in empty_objects)
        for name, box in group:
            frame = tensor_frame(TensorInfo(shape_of(box), tensors[name].dtype))
            segment = _open_segment(segments)
            chunks.append(Stored(name, box, file_name, segment.end, frame.archive_size))
            segment.add(frame.header, len(frame.header))
            segment.add(Values(name, box, frame.trailer), frame.archive_size - len(frame.header))
        files.append(OutputFile.of_segments(file_name, segments))
    return files, chunks


def index_files(
    tensors: Mapping[str, TensorInfo], chunks: Collection[Stored], common: Mapping[str, Any], iteration: int
) -> tuple[list[OutputFile], list[OutputFile]]:
    """An iteration's common state, and the markers by which a reader finds its chunks."""
    state = {**common, "args": Instance(Global("argparse", "Namespace"), common["args"]), "iteration": iteration}
    markers = {METADATA: _index(tensors, chunks), BACKENDS: json_bytes(BACKEND_VERSIONS)}
    return [OutputFile.holding(COMMON, saved(state))], [OutputFile.holding(*marker) for marker in markers.items()]


def _open_segment(segments: list[Segment]) -> Segment:
    """A chunk lies in one segment, since its trailer needs the checksum of all its values."""
    last = segments[-1]
    if last.size >= SEGMENT_BYTES:
        gap = -last.end % ALIGNMENT
        last.add(Zeros(gap), gap)
        segments.append(Segment(last.end))
    return segments[-1]


def _index(tensors: Mapping[str, TensorInfo], chunks: Collection[Stored]) -> bytes:
    """What `.metadata` holds. A chunk's records take ten times the memory of its `Stored`, so they are made lazily."""
    boxes: dict[str, list[Box]] = defaultdict(list)
    for chunk in chunks:
        if chunk.box is not None:
            boxes[chunk.name].append(chunk.box)
    entries = {name: _tensor_record(info, boxes[name]) for name, info in tensors.items()}
    objects = {chunk.name: _record("BytesStorageMetadata") for chunk in chunks if chunk.box is None}
    return dumps(
        _record(
            "Metadata",
            state_dict_metadata=entries | objects,
            planner_data=None,
            storage_data=LazyDict(_places(chunks)),
            storage_meta=None,
            version="1.0.0",
        )
    )


def _tensor_record(info: TensorInfo, boxes: Iterable[Box]) -> Instance:
    chunks = (Instance(_CHUNK, {"offsets": _offsets(box), "sizes": Call(_SIZE, (shape_of(box),))}) for box in boxes)
    size = Call(_SIZE, (info.shape,))
    return _record("TensorStorageMetadata", properties=_properties(info.dtype), size=size, chunks=LazyList(chunks))


def _places(chunks: Iterable[Stored]) -> Iterator[tuple[Instance, Instance]]:
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    for name, box, file_name, offset, length in chunks:
        key = {"fqn": name} if box is None else {"fqn": name, "offset": _offsets(box), "index": next(numbers[name])}
        yield (
            Instance(_INDEX, key),
            Instance(_STORAGE, {"relative_path": file_name, "offset": offset, "length": length}),
        )


def _offsets(box: Box) -> Call:
    return Call(_SIZE, (tuple([axis.start for axis in box]),))


def _record(cls: str, **fields: Any) -> Instance:
    return Instance(Global(f"{_DCP}.metadata", cls), fields or None)


def _properties(dtype: DType) -> Instance:
    layout = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    state = (Global("torch", dtype.name), layout, False, contiguous, False)
    return Instance(Global(f"{_DCP}.metadata", "TensorProperties"), state)

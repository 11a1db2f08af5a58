"""Reads torch's distributed checkpoint, whatever its tensors are called, and without running its pickles."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.chunks import Chunk, ChunkStore
from mcore_bridge.formats.files import (
    checked_shape,
    inside,
    parsing,
    read_json,
    refuse_lfs_pointer,
    require_size,
    size_of,
)
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.pickles import archive_reader, inert
from mcore_bridge.formats.pickles.inert import attributes
from mcore_bridge.formats.torch_dist.folders import BACKENDS, METADATA
from mcore_bridge.formats.torch_dist.locator import Locator, Span, Unlocated
from mcore_bridge.mapping.boxes import Box, box_at, intersect, whole
from mcore_bridge.mapping.store import Store, TensorInfo


@dataclass(frozen=True)
class Container:
    """A checkpoint's index. Only the tensors that are asked for are described, and need their files."""

    index: Path
    entries: dict[str, Any]  # each tensor's record
    spans: dict[tuple[str, Any], Span]  # by name and offsets, which are None for a saved object

    def tensors(self, names: Collection[str], clipped: bool = False) -> tuple[Store, list[Path]]:
        """Those of these names, and the files that they lie in. `clipped`: a chunk may reach past its tensor's end."""
        locator, tensors, chunks = Locator(), {}, {}
        with parsing(self.index, "torch_dist index"):
            for name in names:
                tensors[name], chunks[name] = _describe(name, attributes(self.entries[name]), self.spans, locator)
                if clipped:
                    inside_it = ((intersect(box, whole(tensors[name].shape)), place) for box, place in chunks[name])
                    chunks[name] = [(box, place) for box, place in inside_it if box]
        files = _require_files(span for (name, _), span in self.spans.items() if name in tensors)
        return ChunkStore(tensors, chunks, self.index), files

    def boxes(self, name: str) -> list[Box]:
        """The chunks in which a tensor was saved."""
        with parsing(self.index, "torch_dist index"):
            places = (chunk.state for chunk in attributes(self.entries[name])["chunks"])
            boxes = (box_at(checked_shape(place["offsets"]), checked_shape(place["sizes"])) for place in places)
            return [box for box in dict.fromkeys(boxes) if all(box)]

    def place_of_values(self, name: str) -> Span:
        """Of a tensor that is one chunk."""
        info, ((_, locate),) = _describe(name, attributes(self.entries[name]), self.spans, Locator())
        location = locate() if callable(locate) else locate
        return Span(location.path, location.offset, info.nbytes)

    def saved_object(self, name: str) -> Any:
        """The saved object of that name as an `Inert`, or None if there is none."""
        span = self.spans.get((name, None))
        if span is None:
            return None
        _require_files([span])
        return archive_reader.load(*span)


@parsed_once
def open_container(folder: Path) -> Container:
    path = folder / METADATA
    metadata = attributes(inert.loads(_read_metadata(path), path))
    with parsing(path, "torch_dist index"):
        records = metadata["state_dict_metadata"].items()
        entries = {name: entry for name, entry in records if not entry.named.endswith("BytesStorageMetadata")}
        return Container(path, entries, _spans(metadata["storage_data"], path))


def _read_metadata(path: Path) -> bytes:
    backends = path.with_name(BACKENDS)
    if backends.exists() and (backend := read_json(backends).get("sharded_backend")) != "torch_dist":
        raise BridgeError(f"{backends} names the format {backend!r}. Save it with --ckpt-format torch_dist.")
    if not path.exists():
        raise BridgeError(
            f"{path} is missing. It is written last, so the save did not finish, or a copy left out "
            "hidden files. Copy it again, or use an earlier iteration."
        )
    if size_of(path) > archive_reader.MAX_PICKLE_BYTES:
        raise BridgeError(f"{path} is past the limit of {archive_reader.MAX_PICKLE_BYTES:,} bytes for a pickle.")
    refuse_lfs_pointer(path)
    return path.read_bytes()


def _spans(storage_data: dict[Any, Any], index: Path) -> dict[tuple[str, Any], Span]:
    file_named = cache(lambda name: inside(index.parent, name, index))
    spans = {}
    for key, value in storage_data.items():
        chunk, place = key.state, value.state
        if place.get("transform_descriptors"):
            raise BridgeError(f"{index}: {chunk['fqn']} is compressed or encrypted. Save it without extensions.")
        offset, length = checked_shape((place["offset"], place["length"]))
        spans[chunk["fqn"], chunk.get("offset")] = Span(file_named(place["relative_path"]), offset, length)
    return spans


def _describe(
    name: str, entry: dict[str, Any], spans: dict[tuple[str, Any], Span], locator: Locator
) -> tuple[TensorInfo, list[Chunk]]:
    properties = entry["properties"].state
    dtype = archive_reader.dtype_named(properties["dtype"] if isinstance(properties, dict) else properties[0])
    chunks: dict[Any, Chunk] = {}
    info_of = cache(lambda sizes: TensorInfo(sizes, dtype))
    for chunk in entry["chunks"]:
        offsets, sizes = checked_shape(chunk.state["offsets"]), checked_shape(chunk.state["sizes"])
        # A chunk that was never stored is left out, so that it is reported as the gap that it is.
        if all(sizes) and (span := spans.get((name, offsets))):
            chunks[offsets] = box_at(offsets, sizes), Unlocated(locator, name, info_of(sizes), span)
    return TensorInfo(checked_shape(entry["size"]), dtype), list(chunks.values())


def _require_files(spans: Iterable[Span]) -> list[Path]:
    ends: dict[Path, int] = {}
    for span in spans:
        ends[span.path] = max(ends.get(span.path, 0), span.offset + span.length)
    for path, end in ends.items():
        require_size(path, end)
    return sorted(ends)

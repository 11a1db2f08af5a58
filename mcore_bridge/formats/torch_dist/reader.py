"""Reads a torch_dist checkpoint, without torch and without running its pickles."""

import re
from collections.abc import Iterable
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
from mcore_bridge.formats.pickles import archive_reader, inert
from mcore_bridge.formats.pickles.inert import attributes
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA
from mcore_bridge.formats.torch_dist.locator import Locator, Span, Unlocated
from mcore_bridge.mapping.boxes import box_at
from mcore_bridge.mapping.store import Store, TensorInfo

_COMMON_OBJECT = "common_state/shard_0_1"
_TRAINING_STATE = re.compile(r"(^|\.)(optimizer|opt_param_scheduler|rng_state|rerun_state_machine\w*)\b|_extra_state$")


@dataclass(frozen=True)
class TorchDist:
    folder: Path
    weights: Store  # under the names on disk
    training_state: list[str]  # the tensors that are not the model's, and that were not looked at
    common: dict[str, Any]
    files: list[Path]

    @property
    def args(self) -> dict[str, Any]:
        return attributes(self.common.get("args"))


def open_torch_dist(folder: Path) -> TorchDist:
    path = folder / METADATA
    metadata = attributes(inert.loads(_read_metadata(path), path))
    with parsing(path, "torch_dist index"):
        spans = _spans(metadata["storage_data"], path)
        locator = Locator()
        tensors, chunks, training_state = {}, {}, []
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.named.endswith("BytesStorageMetadata"):
                continue
            if _TRAINING_STATE.search(name):
                training_state.append(name)
            else:
                tensors[name], chunks[name] = _describe(name, attributes(entry), spans, locator)
    # A file that holds only optimizer state may have been deleted to save space.
    files = _require_files(span for (name, _), span in spans.items() if name in tensors)
    common = _read_common(folder, spans.get((_COMMON_OBJECT, None)))
    return TorchDist(folder, ChunkStore(tensors, chunks, path), training_state, common, [path, *files])


def _read_metadata(path: Path) -> bytes:
    backends = path.with_name(BACKENDS)
    if backends.exists() and (backend := read_json(backends).get("sharded_backend")) != "torch_dist":
        raise BridgeError(f"{backends} names the format {backend!r}. Save it with --ckpt-format torch_dist.")
    if not path.exists():
        raise BridgeError(
            f"{path} is missing. Megatron writes it last, so the save did not finish, or a copy left out "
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


def _read_common(folder: Path, span: Span | None) -> dict[str, Any]:
    if (folder / COMMON).exists():
        return attributes(archive_reader.load(folder / COMMON))
    if span is None:
        return {}
    _require_files([span])
    with parsing(span.path, "common state"):
        return attributes(archive_reader.load(*span)[0])

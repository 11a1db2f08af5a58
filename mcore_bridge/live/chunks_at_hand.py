"""Gives megatron-core's loader the chunks that it is about to read from a bucket, and no others."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories

from mcore_bridge.formats.torch_dist.container import open_container
from mcore_bridge.mapping.boxes import box_at, intersect
from mcore_bridge.storage.mirror import mirrored
from mcore_bridge.storage.reading import Extent


class RemoteChunks:
    """The files of the remote checkpoint in `folder`, for a local `view` that has only its index."""

    def __init__(self, folder: Path, view: Path) -> None:
        self._folder, self._view, self._container = folder, view, open_container(folder)

    @contextmanager
    def at_hand(self, wanted: dict[str, Any]) -> Iterator[None]:
        """Within the block, the view has the chunks that overlap these sharded tensors."""
        shards, boxes = {name: dict(state) for name, state in wanted.items()}, defaultdict(list)
        apply_factories(shards)
        for shard in nested_values(shards):
            shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
            boxes[shard.key].append(box_at(tuple(shard.global_offset), shape))
        spans = [
            self._container.spans[key, tuple(span.start for span in chunk)]
            for key in boxes.keys() & self._container.entries.keys()  # The loader tells of one that is missing.
            for chunk in self._container.boxes(key)
            if any(len(box) != len(chunk) or intersect(box, chunk) is not None for box in boxes[key])
        ]
        links = {self._view / path.relative_to(self._folder): path for path in {span.path for span in spans}}
        with mirrored(links, [Extent(path, offset, offset + length) for path, offset, length in spans]):
            yield

"""Writes a live model: as a Hugging Face folder, or with megatron-core's own saver."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject

from mcore_bridge.formats.output import OutputFile, Values
from mcore_bridge.formats.torch_dist.writer import ITERATION
from mcore_bridge.live import stock_saver
from mcore_bridge.live.loading import bits_of
from mcore_bridge.live.shards import sharded_metadata
from mcore_bridge.mapping.boxes import Box, positions, whole
from mcore_bridge.mapping.layout import Placement, extra_state_keys
from mcore_bridge.mapping.store import Store, TensorInfo
from mcore_bridge.transfer.sink import Writer


def tensors_in(files: Sequence[OutputFile]) -> list[str]:
    """The names of the files' tensors, in the order of their bytes."""
    pieces = (piece for file in files for segment in file.segments for piece in segment.pieces)
    return list(dict.fromkeys(piece.name for piece in pieces if isinstance(piece, Values)))


class _Arriving(Store):
    """A store of the tensors that an exchange yields.

    Holds one tensor at a time, so it must be read in the order in which they arrive.
    """

    def __init__(self, tensors: Mapping[str, TensorInfo], arrivals: Iterator[tuple[str, torch.Tensor]]) -> None:
        self.tensors, self._arrivals = tensors, arrivals
        self._current: dict[str, np.ndarray] = {}

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name not in self._current:
            self._current.clear()
            arrived, tensor = next(self._arrivals)
            self._current[arrived] = bits_of(tensor)
        out[...] = self._current[name][positions(box, whole(self.tensors[name].shape))]


def write_arriving(
    writer: Writer, tensors: Mapping[str, TensorInfo], arrivals: Iterator[tuple[str, torch.Tensor]]
) -> None:
    try:
        writer.write(_Arriving(tensors, arrivals), threads=1)
    finally:
        for _ in arrivals:  # The other ranks need our shards, even if our own disk has failed.
            pass


def save_sharded(
    chunks: Sequence[Any], folder: Path, placement: Placement, common: Mapping[str, Any], destination: Path
) -> None:
    """Save the model's shards under the names of `placement`'s layout, whichever layer spec the model has."""
    metadata = sharded_metadata(numbered=not placement.layout.stacked)
    state = {f"model{number}": chunk.sharded_state_dict(metadata=metadata) for number, chunk in enumerate(chunks)}
    other = Placement(placement.rules, replace(placement.layout, local=not placement.layout.local))
    renames = {other.place(rule).name: placement.place(rule).name for rule in placement.rules if rule.local_key}
    for entry in nested_values(state):
        entry.key = renames.get(entry.key, entry.key)
    if chunks[0].config.transformer_impl == "local" and torch.distributed.get_rank() == 0:
        own = set(extra_state_keys(Placement(placement.rules, replace(placement.layout, local=True))))
        absent = [key for key in extra_state_keys(placement) if key not in own]
        state |= {key: ShardedObject.empty_from_unique_key(key) for key in absent}
    plain = {"args": Namespace(**common["args"]), "checkpoint_version": common["checkpoint_version"]}
    stock_saver.save({**state, **plain, "iteration": ITERATION}, folder, common["content_metadata"], destination)

"""Loads a checkpoint with megatron-core's own loader. None of our rules takes part."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factories

# The local spec's name on disk for the norm before the experts, and Transformer Engine's.
_LOCAL_NORM, _ENGINE_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"


def load(
    chunks: Sequence[Any],
    folder: Path,
    stored: Collection[str],
    content: dict[str, Any],
    prefix: str,
    chosen: Callable[[str], bool] | None = None,
) -> None:
    """`stored` holds the checkpoint's tensor names, less `prefix`, and `content` its content metadata.

    `chosen` picks the parameters to fill, by their live names. `folder` must be a `loadable` one.
    """
    metadata = {**content, "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    with torch.no_grad():
        for chunk in chunks:
            for parameter in (p for name, p in chunk.named_parameters() if not chosen or chosen(name)):
                parameter.fill_(torch.nan)  # The loader says nothing of a part that it did not find.
    wanted = {}
    for number, chunk in enumerate(chunks):
        state = chunk.sharded_state_dict(metadata=metadata)
        wanted[f"model{number}"] = {
            name: entry
            for name, entry in state.items()
            if not isinstance(entry, ShardedObject) and (not chosen or chosen(name))
        }
    for entry in nested_values(wanted):
        renamed = entry.key.replace(_LOCAL_NORM, _ENGINE_NORM)
        entry.key = prefix + (renamed if entry.key not in stored and renamed in stored else entry.key)
    if chosen:
        _load_part(wanted, folder)
        return
    loaded = dist_checkpointing.load(wanted, str(folder))
    for number, chunk in enumerate(chunks):
        chunk.load_state_dict(loaded[f"model{number}"], strict=False)


def _load_part(wanted: dict[str, Any], folder: Path) -> None:
    """In place. Version 0.16 loads a part of a stacked tensor only if the layer's axis is the shard's own."""
    apply_factories(wanted)
    parts = {}
    for number, entry in enumerate(nested_values(wanted)):
        shape = (1,) * entry.prepend_axis_num + tuple(entry.local_shape)
        parts[str(number)] = replace(entry, data=entry.data.view(shape), local_shape=shape, prepend_axis_num=0)
    dist_checkpointing.load(parts, str(folder), validate_access_integrity=False)

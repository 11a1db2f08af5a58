"""Loads a checkpoint with megatron-core's own loader. None of our rules takes part."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factories

from mcore_bridge.errors import BridgeError
from mcore_bridge.live.loadable import Loadable
from mcore_bridge.mapping.layout import HEAD_BIAS_KEY, VISUAL

# Norms whose name on disk depends on the layer spec: the local spec's, and Transformer Engine's.
_ENGINE_NAMES = {
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "q_layernorm.weight": "linear_q_up_proj.layer_norm_weight",
    "kv_layernorm.weight": "linear_kv_up_proj.layer_norm_weight",
}


def load(
    chunks: Sequence[Any],
    saved: Loadable,
    stored: Collection[str],
    content: dict[str, Any],
    prefix: str,
    chosen: Callable[[str], bool] | None = None,
    keys: Mapping[str, str] | None = None,
    with_tower: bool = True,
) -> None:
    """Load a checkpoint with Megatron's own loader.

    `stored` holds the checkpoint's tensor names, less `prefix`, and `content` its content metadata.

    `chosen` picks the parameters to fill, by their live names. `keys` has the
    checkpoint's key for each of the model's, where they differ.
    """
    if any(name.endswith(".in_proj.weight") for name in stored):
        raise BridgeError(
            f"{saved.folder} is in the swift dialect, which only ms-swift's own modules can run. Convert it to Hugging "
            "Face and check that, or compare the tensors with `verify`."
        )
    metadata = {**content, "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    with torch.no_grad():
        for chunk in chunks:
            biases = ((name, buffer) for name, buffer in chunk.named_buffers() if name.endswith("expert_bias"))
            for parameter in (p for name, p in (*chunk.named_parameters(), *biases) if not chosen or chosen(name)):
                parameter.fill_(torch.nan)  # The loader says nothing of a part that it did not find.
            if HEAD_BIAS_KEY not in stored and getattr(getattr(chunk, "output_layer", None), "bias", None) is not None:
                chunk.output_layer.bias.zero_()  # verl's value head has none.
    wanted = {}
    for number, chunk in enumerate(chunks):
        state = chunk.sharded_state_dict(metadata=metadata)
        wanted[f"model{number}"] = {
            name: entry
            for name, entry in state.items()
            if not isinstance(entry, ShardedObject) and (not chosen or chosen(name))
            if name != HEAD_BIAS_KEY or name in stored
            if with_tower or not name.startswith(VISUAL)
        }
    for entry in nested_values(wanted):
        ours = entry.key, *(entry.key.replace(local, engine) for local, engine in _ENGINE_NAMES.items())
        theirs = [(keys or {}).get(key, key) for key in ours]
        entry.key = prefix + next((key for key in theirs if key in stored), theirs[0])
    with saved.at_hand(wanted):
        if chosen:
            _load_part(wanted, saved.folder)
            return
        loaded = dist_checkpointing.load(wanted, str(saved.folder))
    for number, chunk in enumerate(chunks):
        chunk.load_state_dict(loaded[f"model{number}"], strict=False)


def _load_part(wanted: dict[str, Any], folder: Path) -> None:
    """Load some of the shards.

    In place. Version 0.16 loads a part of a stacked tensor only if the layer's axis is the shard's own.
    """
    apply_factories(wanted)
    parts = {}
    for number, entry in enumerate(nested_values(wanted)):
        shape = (1,) * entry.prepend_axis_num + tuple(entry.local_shape)
        parts[str(number)] = replace(entry, data=entry.data.view(shape), local_shape=shape, prepend_axis_num=0)
    dist_checkpointing.load(parts, str(folder), validate_access_integrity=False)

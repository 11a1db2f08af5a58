"""Lets the check's model load a checkpoint that has another tool's keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mcore_bridge.architecture.dialects import PROJECTOR_IN_MEGATRON, TOWER_IN_MEGATRON, require_runnable
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.layout import VISUAL, Layout, Placement, without_part
from mcore_bridge.modeling.tower_modules import key_of
from mcore_bridge.transforms.floats import decode


def stored_keys(checkpoint: Checkpoint, layout: Layout) -> dict[str, str]:
    """For each key that the model asks for, the checkpoint's. Megatron adds the names of parts to a key itself."""
    if not checkpoint.respellings:
        return {}
    require_runnable(checkpoint.respellings, "Compare the tensors instead, with plain `verify`.")
    models = checkpoint.model, checkpoint.model.spelled(checkpoint.respellings, swift_rows=False)
    specs = [replace(layout, local=local) for local in (False, True)]  # Each has its own names for some norms.
    ours, theirs = (
        [without_part(place.name) for spec in specs for place in Placement(model.rules, spec).places]
        for model in models
    )
    return dict(zip(ours, theirs, strict=True))


def has_megatron_tower(checkpoint: Checkpoint) -> bool:
    """Our tower is transformers' module, so megatron-core's loader cannot fill it from such a checkpoint."""
    return bool({TOWER_IN_MEGATRON, PROJECTOR_IN_MEGATRON} & set(checkpoint.respellings))


def fill_tower(chunks: Sequence[Any], checkpoint: Checkpoint) -> None:
    tower, weights = checkpoint.model.arch.tower, checkpoint.weights
    assert tower is not None
    for name, parameter in (named for chunk in chunks for named in chunk.named_parameters()):
        if name.startswith(VISUAL):
            info = weights.tensors[own := tower.prefix + key_of(tower, name.removeprefix(VISUAL))]
            parameter.data.copy_(torch.from_numpy(decode(weights.read(own, whole(info.shape)), info.dtype)))

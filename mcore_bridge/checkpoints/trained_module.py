"""Finds the Hugging Face model in the state dict of whatever module a trainer wrapped around it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mcore_bridge.checkpoints import peft_state, stacked_experts
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.conform import in_published_spelling
from mcore_bridge.checkpoints.frozen import open_base, with_frozen_weights
from mcore_bridge.checkpoints.huggingface import tidy, with_plain_values
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.settle import settle, with_critics_head
from mcore_bridge.checkpoints.tensor_names import find_place, take_model
from mcore_bridge.mapping.store import JoinedStore


def open_trained(
    checkpoint: Checkpoint, options: OpenOptions, folders: Sequence[Path], *, complete: bool
) -> Checkpoint:
    """The language model within the state dict of a trained module.

    `checkpoint` has its weights as they were saved, and `folders` may hold its config.

    Unless it is known to be `complete`, the tensors that it lacks are taken to have been frozen.
    """
    account, origin, saved = checkpoint.account, checkpoint.path, checkpoint.weights.tensors
    description = _find_description(options, folders[0], account)
    stored = account.skip_matching(checkpoint.weights, options.skip)
    if (head := stored.tensors.get("score.weight")) and description and description.is_supported:
        description = with_critics_head(description, head, origin, account)
    checkpoint = replace(checkpoint, weights=stored, known_description=description)
    place = find_place(stored.tensors, description, origin)
    if place is None:  # Nothing here is a language model's, which the plan will say.
        return with_plain_values(checkpoint, saved, folders, options)
    inside, apart = take_model(stored, place, account, origin)
    weights = account.skip_matching(inside, options.skip)
    skipped = {name: info for name, info in saved.items() if name not in stored.tensors}
    skipped |= {name: info for name, info in inside.tensors.items() if name not in weights.tensors}
    weights, adapter = peft_state.split_adapter(weights, options.adapter_config, folders, origin, account)
    if any(map(stacked_experts.is_shard, weights.tensors)):
        weights = stacked_experts.split_shards(weights, origin)
        account.notes.append("Split XTuner's shards into separate experts.")
    weights = tidy(weights, description, (), account, origin)
    checkpoint = replace(checkpoint, weights=weights, adapter=adapter, outside_model=apart)
    checkpoint = with_plain_values(checkpoint, saved, folders, options)
    if not complete and _is_supported(checkpoint):
        checkpoint = _held_against_all_tensors(checkpoint, options)
    if not complete and _is_supported(checkpoint):
        checkpoint = with_frozen_weights(in_published_spelling(checkpoint), place, skipped, options)
    if adapter:  # A resumed merge must notice a corrected alpha.
        config = peft_state.find_config(options.adapter_config, folders, origin)
        return replace(checkpoint, files=[*checkpoint.files, config])
    return checkpoint


def _find_description(options: OpenOptions, folder: Path, account: Account) -> Description | None:
    description = settle(read_record(folder), options, account)
    if description and options.num_labels:
        description = description.with_head(options.num_labels)
    if description is None or description.config.get("moe_implementation") != "shard":
        return description
    config = {key: value for key, value in description.config.items() if key not in stacked_experts.SHARD_SETTINGS}
    return description.with_config(config)


def _is_supported(checkpoint: Checkpoint) -> bool:
    """Whether a family reads the config.

    Tensors can be inspected and compared without a model. A conversion reports why there is none.
    """
    return checkpoint.known_description is not None and checkpoint.description.is_supported


def _held_against_all_tensors(checkpoint: Checkpoint, options: OpenOptions) -> Checkpoint:
    description, weights, origin = checkpoint.description, checkpoint.weights, checkpoint.path
    counted = description.held_against(weights.tensors.values(), origin)
    if counted.fault:  # What was frozen is in the base.
        start = open_base(f"{origin} lacks most tensors of the model in {description.origin}", options)
        counted = description.held_against(JoinedStore(start.weights, weights).tensors.values(), start.path)
    return replace(checkpoint, known_description=counted)

"""Compares what two checkpoints say that their models compute."""

from collections.abc import Iterator
from itertools import product

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.differences import differing_settings
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.verify.report import ConfigDifference


def compare_settings(first: Checkpoint, second: Checkpoint) -> list[ConfigDifference]:
    """The settings in which two checkpoints differ.

    A checkpoint's config and its saved args must both hold, so each is held against both of the other's.
    """
    found: dict[tuple[object, ...], ConfigDifference] = {}
    for (here, ours), (there, theirs) in product(_statements(first), _statements(second)):
        for setting, values in differing_settings(ours, theirs).items():
            found.setdefault((setting, *sorted(map(repr, values))), ConfigDifference(setting, *values, here, there))
    return list(found.values())


def _statements(checkpoint: Checkpoint) -> Iterator[tuple[str, Architecture]]:
    yield checkpoint.description.origin, checkpoint.model.arch
    if checkpoint.trained_as:
        recorded = checkpoint.description.as_trained
        yield recorded.origin if recorded else f"the args saved in {checkpoint.path}", checkpoint.trained_as

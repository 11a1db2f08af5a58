"""Tells by their names the tensors that a fine-tuning adds to a model, so that none is taken for clutter."""

import re
from collections.abc import Iterable

from mcore_bridge.errors import some_of

_ADDED = re.compile(
    r"(^|\.)(lora_|adapter\.|modules_to_save\.|trainable_tokens_|mindpet_|ia3_|lokr_|hada_|oft_|prompt_encoder\.)"
)
MERGE_FIRST = "They hold what a fine-tuning learned: merge them into the weights in the trainer that saved them."


def added_by_tuning(names: Iterable[str]) -> list[str]:
    return list(filter(_ADDED.search, names))


def loss_warnings(skipped: Iterable[str]) -> list[str]:
    """What to tell a user who left out these tensors."""
    lost = added_by_tuning(skipped)
    return [f"--skip leaves out {some_of(lost, 3)}, so the result lacks what that adapter learned."] if lost else []

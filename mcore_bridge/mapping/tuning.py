"""Tells by their names the tensors that a fine-tuning or a quantiser adds, so that none is taken for clutter."""

import re
from collections.abc import Iterable

from mcore_bridge.errors import some_of

_ADDED = re.compile(
    r"(^|\.)(lora_|adapter\.|modules_to_save\.|trainable_tokens_|mindpet_|ia3_|lokr_|hada_|oft_|prompt_encoder\.)"
)
_SCALE = re.compile(r"[._](scales?|scale_inv|scale_2|zero_point|qzeros|g_idx|absmax|amax|quant_map|SCB)$|quant_state")
MERGE_FIRST = "They hold what a fine-tuning learned: merge them into the weights in the trainer that saved them."


def added_by_tuning(names: Iterable[str]) -> list[str]:
    return list(filter(_ADDED.search, names))


def holds_scales(names: Iterable[str]) -> bool:
    return any(map(_SCALE.search, names))


def loss_warnings(skipped: Iterable[str]) -> list[str]:
    """What to tell a user who left out these tensors."""
    lost = added_by_tuning(skipped)
    return [f"--skip leaves out {some_of(lost, 3)}, so the result lacks what that adapter learned."] if lost else []

"""The order of an export, and where it may be cut."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from mcore_bridge.mapping.store import TensorInfo

_PART = re.compile(r"\.(lora_[AB]\.)?weight(_scale_inv|_packed|_scale|_shape)?$|(?<=_proj)_(blocks|scales)$")


def together(names: Iterable[str]) -> list[list[str]]:
    """The names, in the groups that an engine must get in one call.

    A weight goes with its scale, and a factor with the other. SGLang joins latent attention's two down projections,
    and drops one that comes alone.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[_PART.sub("", name).replace(".kv_a_proj_with_mqa", ".q_a_proj")].append(name)
    return list(groups.values())


def in_order(names: Iterable[str]) -> list[str]:
    return [name for group in together(names) for name in group]


def batches(tensors: Mapping[str, TensorInfo], limit: int) -> Iterator[list[str]]:
    """Whole groups, of at most `limit` bytes in all. A larger group is a batch of its own."""
    batch: list[str] = []
    filled = 0
    for group in together(tensors):
        size = sum(tensors[name].nbytes for name in group)
        if batch and filled + size > limit:
            yield batch
            batch, filled = [], 0
        batch += group
        filled += size
    if batch:
        yield batch

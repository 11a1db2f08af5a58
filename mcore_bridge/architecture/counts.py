"""Bounds on what a config counts, since a rule or a module is made for each layer, expert and head."""

import math
from collections.abc import Iterable

from mcore_bridge.architecture.config import CountError
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.mapping.store import TensorInfo

# Ten times what the largest published models have.
MOST_IN_ALL_LAYERS = 1 << 18
# So few cost nothing to plan, and the plan then names the very tensors that are missing.
FEW = 512


def require_modest(arch: Architecture, origin: str) -> None:
    for what, count in {"experts": arch.moe.experts if arch.moe else 0, "heads": _heads(arch)}.items():
        if (layers := arch.layers + arch.mtp_layers) * count > MOST_IN_ALL_LAYERS:
            raise CountError(
                f"{origin}: {layers:,} layers of {count:,} {what} are past the limit of {MOST_IN_ALL_LAYERS:,} "
                f"{what} in all. Correct the counts."
            )


def unfilled(arch: Architecture, tensors: Iterable[TensorInfo], few: int = FEW) -> str | None:
    """What `arch` counts, if these tensors are too few for that in any layout. Counts of up to `few` pass."""
    shapes = [info.shape for info in tensors if len(info.shape) > 1 and info.nbytes]
    matrices, widest = sum(math.prod(shape[:-2]) for shape in shapes), max(map(max, shapes), default=0)
    counts = {
        "layers": arch.layers,
        "experts in all": len(arch.moe.layers) * arch.moe.experts if arch.moe else 0,
        "matrices in the vision tower": sum(len(shape) > 1 for _, shape in arch.tower.tensors) if arch.tower else 0,
    }
    # Each of these has a matrix of its own.
    for what, count in counts.items():
        if count > max(matrices, few):
            return f"{count:,} {what}, but the tensors hold only {matrices:,} matrices"
    if _heads(arch) > max(widest, few):
        return f"{_heads(arch):,} heads, but no tensor is wider than {widest:,}"
    return None


def _heads(arch: Architecture) -> int:
    counts = [count for own in arch.kinds_of_layer for count in (own.heads, own.kv_heads)]
    return max(*counts, arch.delta_net.key_heads if arch.delta_net else 0)

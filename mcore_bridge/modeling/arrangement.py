"""The way back from a prepared batch's layout to that of the caller's `input_ids`."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Arrangement:
    # For each place in input_ids, its flat index in this rank's batch, or -1. None if every token is where it was.
    slots: torch.Tensor | None

    def restore(self, output: torch.Tensor, context_group: Any) -> torch.Tensor:
        """`output` is [rows, tokens, channels]. The result has zeros at the padding."""
        if self.slots is None:
            return output
        restored = output.flatten(0, 1)[self.slots].masked_fill_(self.slots[..., None] < 0, 0)
        return _Summed.apply(restored, context_group) if context_group.size() > 1 else restored


class _Summed(torch.autograd.Function):
    """Each context-parallel rank has a loss of its own, which Megatron averages as it does those of replicas."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        context.mark_dirty(values)
        dist.all_reduce(values, group=group)
        return values

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient, group=context.group)
        return gradient, None

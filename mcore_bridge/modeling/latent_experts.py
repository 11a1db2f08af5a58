"""The projections around experts that have a width of their own. Megatron builds them only with Transformer Engine."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from megatron.core.transformer.moe import moe_layer


def with_latent_projections(config: Any) -> AbstractContextManager[Any]:
    """Within the block, a model can be built with them under either layer spec. No spec has a place for them."""
    if not config.moe_latent_size:
        return nullcontext()
    return mock.patch.multiple(moe_layer, create=True, HAVE_TE=True, TELinear=_WholeLinear)


class _WholeLinear(torch.nn.Module):
    """A linear layer of which each tensor-parallel rank has all."""

    def __init__(self, inputs: int, outputs: int, config: Any, init_method: Any, **_: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        if config.perform_initialization:
            init_method(self.weight)
        # Tells Megatron to sum this gradient over the ranks that share the sequence.
        vars(self.weight).update(sequence_parallel=config.sequence_parallel)

    def forward(self, values: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.nn.functional.linear(values, self.weight), None

    def get_extra_state(self) -> None:
        """Megatron's own layer saves such an object, and so asks for one."""

    def set_extra_state(self, state: Any) -> None:
        pass

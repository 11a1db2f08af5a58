"""The projections around experts that have a width of their own. Megatron builds them only with Transformer Engine."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from megatron.core.transformer.moe import moe_layer

from mcore_bridge.modeling.modules import DuplicatedLinear


def with_latent_projections(config: Any) -> AbstractContextManager[Any]:
    """Within the block, a model can be built with them under either layer spec. No spec has a place for them."""
    if not config.moe_latent_size:
        return nullcontext()
    return mock.patch.multiple(moe_layer, create=True, HAVE_TE=True, TELinear=DuplicatedLinear)

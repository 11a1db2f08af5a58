"""Megatron's gated delta net, for where flash-linear-attention's kernels cannot run."""

import copy
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from megatron.core.ssm import gated_delta_net

from mcore_bridge.modeling.packages import delta_net_modules


def lacks_kernels() -> bool:
    """Whether this machine has a GPU, but no flash-linear-attention to run on it."""
    return torch.cuda.is_available() and not gated_delta_net.HAVE_FLA


def delta_net_class(dtype: torch.dtype) -> type:
    """The kernels need a GPU, and none of them computes in true float32."""
    fast = torch.cuda.is_available() and gated_delta_net.HAVE_FLA and dtype != torch.float32
    return gated_delta_net.GatedDeltaNet if fast else PlainDeltaNet


class PlainDeltaNet(gated_delta_net.GatedDeltaNet):
    """Takes Megatron's own path in plain torch.

    `deterministic_mode` chooses that path. Only this module gets it, since Transformer Engine's attention refuses it.
    """

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        config = copy.copy(config)
        config.deterministic_mode, config.gdn_kernel_backend = True, "torch"
        with ExitStack() as stack:
            for module in delta_net_modules():  # Megatron insists on the package even for this path.
                stack.enter_context(mock.patch.object(module, "HAVE_FLA", True, create=True))
            super().__init__(config, *args, **kwargs)

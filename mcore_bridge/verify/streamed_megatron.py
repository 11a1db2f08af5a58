"""A `GPTModel` that holds one layer at a time. megatron-core's loader fills each when it is reached."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from mcore_bridge.modeling.ranks import device
from mcore_bridge.verify.trace import release_memory

Loader = Callable[[Callable[[str], bool]], None]  # fills the parameters whose names it is told


def _hollow(parameter: torch.nn.Parameter) -> None:
    """Take a parameter's memory away. It keeps its shape, which is all that building and describing a model need."""
    parameter.data = torch.full((), torch.nan, dtype=parameter.dtype, device=device()).expand(parameter.shape)


@contextmanager
def hollow_matrices() -> Iterator[None]:
    """Within the block, Megatron's layers are built without memory for their weights."""

    def hook(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
        if getattr(parameter, "keep_in_fp32", False):  # These are small, and Megatron initialises them in any case.
            return
        if parameter is not None and parameter.dim() > 1 and type(module).__module__.startswith("megatron."):
            _hollow(parameter)

    with register_module_parameter_registration_hook(hook):
        yield


def load_in_stages(model: Any, load: Loader) -> None:
    spare: list[torch.Tensor] = []  # The last layer's memory, which has no pages left to fault in.

    def memory_for(parameter: torch.Tensor) -> torch.Tensor:
        if spare and (spare[-1].shape, spare[-1].dtype) == (parameter.shape, parameter.dtype):
            return spare.pop()
        spare.clear()  # This layer is of another kind.
        return torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)

    def fill(part: Any, chosen: Callable[[str], bool], *_: Any) -> None:
        for name, parameter in part.named_parameters():
            if part is not model or chosen(name):
                parameter.data = memory_for(parameter)
        spare.clear()
        with ExitStack() as stack:
            for other in (layer for layer in model.decoder.layers if layer is not part):
                # Describing every layer for each one would take longer than the loading.
                stack.enter_context(mock.patch.object(other, "sharded_state_dict", lambda *_, **__: {}))
            load(chosen)

    def empty(layer: Any, *_: Any) -> None:
        spare.extend(reversed([parameter.data for parameter in layer.parameters()]))
        for parameter in layer.parameters():
            _hollow(parameter)
        release_memory()

    fill(model, lambda name: not name.startswith("decoder.layers."))
    for index, layer in enumerate(model.decoder.layers):
        layer.register_forward_pre_hook(
            partial(fill, layer, partial(_starts_with, f"decoder.layers.{index}.")), prepend=True
        )
        layer.register_forward_hook(empty)


def _starts_with(prefix: str, name: str) -> bool:
    return name.startswith(prefix)

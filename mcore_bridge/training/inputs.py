"""A model's inputs: tensors in any nesting of mappings, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def to_device(inputs: Any, device: str | int | torch.device, non_blocking: bool = False) -> Any:
    return _map_tensors(inputs, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def to_float_dtype(inputs: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors among the inputs.

    Token ids, masks and other tensors that are not floating-point keep their dtype.
    """
    return _map_tensors(inputs, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply a function to each tensor in nested containers.

    New containers of the same types. The argument is left as it was.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = _map_tensors(item, change)
        return mapping
    if isinstance(value, list | tuple):
        items = [_map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _map_tensors(getattr(value, field.name), change))
        return record
    return value

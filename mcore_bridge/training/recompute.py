"""Gradient checkpointing for a model whose own code has none."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mcore_bridge.errors import BridgeError

_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vision_encoder", "vision_backbone", "vit", "vpm")


def enable_gradient_checkpointing(model: nn.Module, vision_tower: bool | str = False) -> list[str]:
    """Recompute the main stack of layers in the backward pass. Returns the names of the stacks.

    `vision_tower` adds the tower's stack: True finds it by its usual names, and a string is its attribute's.
    """
    tower_names = (*_TOWER_NAMES, vision_tower) if isinstance(vision_tower, str) else _TOWER_NAMES
    modules = dict(model.named_modules())

    def under(name: str, towers: tuple[str, ...]) -> bool:
        return any(f".{tower}." in f".{name}." for tower in towers)

    stacks = [_main_stack({n: m for n, m in modules.items() if not under(n, tower_names)}, type(model).__name__)]
    if vision_tower:
        wanted = (vision_tower,) if isinstance(vision_tower, str) else _TOWER_NAMES
        inside = {name: module for name, module in modules.items() if under(name, wanted)}
        if not inside:
            raise BridgeError(f"The model has no submodule named {' or '.join(wanted)}. Give vision_tower its name.")
        stacks.append(_main_stack(inside, "The vision tower"))
    for stack in stacks:
        for layer in _layers(modules[stack]):
            if getattr(layer.forward, "func", None) is not _recomputed:
                # A partial of a bound method follows the layer through deepcopy, which a closure would not.
                layer.forward = partial(_recomputed, layer, layer.forward)
    return stacks


def _main_stack(modules: dict[str, nn.Module], owner: str) -> str:
    """The list with the most parameter tensors. Their sizes would not do: under ZeRO-3 all are empty."""
    for kind in (nn.ModuleList, nn.Sequential):
        counts = {name: len(list(module.parameters())) for name, module in modules.items() if isinstance(module, kind)}
        if any(counts.values()):
            return max(counts, key=counts.__getitem__)
    raise BridgeError(f"{owner} has no ModuleList or Sequential of layers to recompute.")


def _layers(stack: nn.Module) -> Iterator[nn.Module]:
    for child in stack.children():
        yield from _layers(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _recomputed(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (layer.training and torch.is_grad_enabled()) or getattr(layer, "gradient_checkpointing", False):
        return forward(*args, **kwargs)
    args = tuple(map(_without_cache, args))
    kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
    names, count = list(kwargs), len(args)

    def run(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    # All by position, since torch saves the random state only of the devices that those arguments are on.
    # The reentrant kind would give no gradients to a layer whose inputs are frozen, as they are under peft.
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def _without_cache(value: Any) -> Any:
    """An argument of a layer, or None in the place of a cache.

    The second pass would append to a key-value cache again, and attend to both copies.
    """
    if not hasattr(value, "get_seq_length"):
        return value
    if value.get_seq_length():
        raise BridgeError("A layer cannot be recomputed over a filled key-value cache. Call eval() to generate.")
    return None

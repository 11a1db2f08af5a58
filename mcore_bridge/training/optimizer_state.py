"""Loads what `--to_hf --optimizer_state` wrote into a torch optimizer over the transformers model."""

import math
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.checkpoints.optimizer_state import MASTER, MOMENTS, SETTINGS, Run
from mcore_bridge.checkpoints.tensor_names import Landmarks
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.paths import path_of
from mcore_bridge.mapping.boxes import Shape, box_at
from mcore_bridge.mapping.store import Store
from mcore_bridge.optimizer.in_memory import InMemory
from mcore_bridge.optimizer.reading import open_saved
from mcore_bridge.resuming.schedules import replay_schedule

_DECOUPLED = "decoupled_weight_decay"


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, folder: str | os.PathLike[str], *, scheduler: Any = None
) -> int:
    """Give an Adam or AdamW over `model` the state that lies beside the model in `folder`. Returns the run's step.

    The model may be plain or under FSDP2, where each rank reads only its own part. A new `scheduler` is stepped to the
    run's place, and then decides the learning rate.
    """
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        raise BridgeError(f"The state is Adam's, not {type(optimizer).__name__}'s. Pass torch's Adam or AdamW.")
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        raise BridgeError("The state is plain Adam's. Make the optimizer without amsgrad.")
    stores, run, _ = open_saved(path_of(folder))
    description = Description.of_folder(path_of(folder))
    spelling, marks = InMemory(description.model), Landmarks.of(description)
    held = {role: spelling.store(store) for role, store in stores.items()}
    run = spelling.run(run)
    names = {id(parameter): marks.unwrapped(name) for name, parameter in model.named_parameters()}
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if any(id(parameter) not in names for parameter in trained):
        raise BridgeError("The optimizer has a parameter that is not this model's. Make it after sharding the model.")
    _compare({names[id(parameter)]: tuple(parameter.shape) for parameter in trained}, held[MASTER], folder)
    members = [
        (group, {names[id(p)]: p for p in group["params"] if p.requires_grad and names[id(p)] in held[MASTER].tensors})
        for group in optimizer.param_groups
    ]
    with torch.no_grad():
        for group, parameters in members:
            optimizer.state.update({p: _state_of(p, name, held, run, group) for name, p in parameters.items()})
            _take_settings(group, parameters, run, [key for key in SETTINGS if key != "lr" or scheduler is None])
    if scheduler is not None:
        replay_schedule(scheduler, run)
        for group, parameters in members:
            _compare_rates(group, parameters, run)
    return run.position


def _compare(trained: Mapping[str, Shape], saved: Store, folder: object) -> None:
    unfit = [name for name, info in saved.tensors.items() if trained.get(name, info.shape) != info.shape]
    fresh, idle = [name for name in trained if name not in saved.tensors], sorted(saved.tensors.keys() - trained.keys())
    if unfit or (fresh and idle):
        raise BridgeError(
            f"{folder} has no state of that shape for {some_of(unfit or fresh)}. Freeze what the run froze, and pass "
            "the model that transformers loads from that folder."
        )
    if fresh:
        warnings.warn(f"The run froze {some_of(fresh)}, or had no gradient for them. They start afresh.", stacklevel=3)
    if idle:
        warnings.warn(f"The run trained {some_of(idle)}, and this optimizer does not.", stacklevel=3)


def _state_of(
    parameter: Any, name: str, held: Mapping[str, Store], run: Run, group: Mapping[str, Any]
) -> dict[str, Any]:
    _fill(parameter, held[MASTER], name)
    state = {role: _fill(torch.empty_like(parameter), held[role], name) for role in MOMENTS}
    device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
    return {"step": torch.tensor(float(run.other_steps.get(name, run.step)), device=device), **state}


def _fill(tensor: torch.Tensor, store: Store, name: str) -> torch.Tensor:
    local, sizes, offsets = tensor, tuple(tensor.shape), (0,) * tensor.ndim
    if isinstance(tensor, DTensor):
        local = tensor.to_local()
        sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    if local.numel():
        local.copy_(torch.from_numpy(store.read(name, box_at(offsets, sizes)).view("float32")))
    return tensor


def _take_settings(group: dict[str, Any], names: Collection[str], run: Run, keys: Sequence[str]) -> None:
    """The group gets each setting on which its parameters' own groups agreed."""
    for key in keys:
        had = {name: value for name, value in run.values_of(key).items() if name in names}
        if len(values := set(had.values())) == 1:
            group[key] = values.pop()
        elif others := [name for name, value in had.items() if value != group[key]]:
            warnings.warn(f"{some_of(others)} had another {key} than their group's {group[key]}.", stacklevel=3)
    was_decoupled, is_decoupled = run.values_of(_DECOUPLED), group.get(_DECOUPLED, True)
    if group["weight_decay"] and any(was_decoupled.get(name, True) != is_decoupled for name in names):
        theirs, ours = ("Adam", "AdamW") if is_decoupled else ("AdamW", "Adam")
        warnings.warn(f"The run decayed its weights as {theirs} does, and this optimizer as {ours}.", stacklevel=3)


def _compare_rates(group: Mapping[str, Any], names: Collection[str], run: Run) -> None:
    """A scheduler of another shape or base shows in the rate at which it arrives."""
    rates, bases = run.values_of("lr"), run.values_of("max_lr") | run.values_of("initial_lr")
    rate = float(group["lr"])
    if others := [name for name in names if not math.isclose(rates.get(name, rate), rate, rel_tol=1e-4)]:
        base = f" Its base rate was {bases[others[0]]}." if bases.get(others[0]) else ""
        warnings.warn(
            f"The scheduler arrives at a learning rate of {rate:.6g}, and the run had {rates[others[0]]:.6g} for "
            f"{some_of(others, 3)}. Make the optimizer and the scheduler as the run did.{base}",
            stacklevel=3,
        )

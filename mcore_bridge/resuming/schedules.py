"""Brings a scheduler of Megatron's or of torch's to where a run was."""

import warnings
from typing import Any

import torch

from mcore_bridge.checkpoints.optimizer_state import Run
from mcore_bridge.errors import BridgeError


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """Also sets the learning rates that follow from it."""
    if hasattr(scheduler, "num_steps"):
        _require_same_schedule(scheduler, state)
        scheduler.num_steps = 0  # Megatron's adds the saved position to its own.
    scheduler.load_state_dict(state)
    if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        groups, rates = scheduler.optimizer.param_groups, scheduler.get_last_lr()
        if len(rates) != len(groups):
            raise BridgeError(f"The saved schedule has {len(rates)} groups of parameters, and this has {len(groups)}.")
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def _require_same_schedule(scheduler: Any, state: dict[str, Any]) -> None:
    """By default Megatron's takes the saved shape in silence, and still the new optimizer's peak and floor."""
    own = {} if scheduler.override_opt_param_scheduler else scheduler.state_dict()
    if other := [key for key in own if key != "num_steps" and state.get(key, own[key]) != own[key]]:
        listed = "; ".join(f"{key} is {own[key]}, and was {state[key]}" for key in other)
        raise BridgeError(
            f"The schedule differs from the saved one: {listed}. Make it the same, or make it with "
            "override_opt_param_scheduler=True and use_checkpoint_opt_param_scheduler=False."
        )


def replay_schedule(scheduler: Any, run: Run) -> None:
    """Bring a scheduler to the place of a run that another trainer saved."""
    if not hasattr(scheduler, "num_steps"):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimizer has not stepped
            for _ in range(scheduler.last_epoch, run.scheduler_steps):  # Some compute each rate from the last.
                scheduler.step()
    elif run.megatron_schedule:
        restore_scheduler(scheduler, dict(run.megatron_schedule))
    elif run.samples:
        scheduler.step(run.samples - scheduler.num_steps)
    else:
        raise BridgeError(
            "Megatron's scheduler counts samples, and the run did not save how many it took. Convert it with "
            "--global_batch_size, or leave the scheduler out and step it yourself."
        )

"""What an optimizer on this rank holds for each parameter, whichever of Megatron's wrappers it has, or none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer

from mcore_bridge.checkpoints.optimizer_state import Run
from mcore_bridge.errors import BridgeError
from mcore_bridge.live.shards import Name

MASTER = "param"  # Megatron's name for the float32 copy of a weight
_STEP = "step"
_UNSUPPORTED = ("use_precision_aware_optimizer", "optimizer_cpu_offload")
# Megatron's lists of a wrapper's parameters, each with the list of the tensors that are stepped in their place.
_PAIRS = (
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
    ("float16_groups", "fp32_from_float16_groups"),
)


@dataclass(frozen=True)
class Stepped:
    """A tensor that the optimizer steps: a span of a flattened parameter, or a float32 copy of one."""

    parameter: Name
    span: range
    tensor: torch.Tensor
    is_copy: bool
    is_split: bool  # among the data-parallel ranks
    inner: torch.optim.Optimizer
    group: dict[str, Any]

    @property
    def step(self) -> int:
        """torch counts for each tensor, and the fused optimizers for each group."""
        return int(self.inner.state.get(self.tensor, {}).get(_STEP, self.group.get(_STEP, 0)))

    def state(self) -> dict[str, torch.Tensor]:
        state = {kind: value for kind, value in self.inner.state.get(self.tensor, {}).items() if kind != _STEP}
        for kind, value in state.items():
            if value is not None and not (isinstance(value, torch.Tensor) and value.shape == self.tensor.shape):
                raise BridgeError(
                    f"{type(self.inner).__name__} keeps {kind}, which is not shaped like its parameter, and so cannot "
                    "be saved for other parallel sizes. Leave the optimizer out, and save its state_dict yourself."
                )
        held = {kind: value for kind, value in state.items() if value is not None}
        return held | ({MASTER: self.tensor} if self.is_copy else {})

    def restart(self, kinds: list[str], step: int) -> None:
        """Give it zeros of these kinds, to be filled, and a counter of its own."""
        self.inner.state.pop(self.tensor, None)
        state = self.inner.state[self.tensor]
        state.update({kind: torch.zeros_like(self.tensor) for kind in kinds})
        if step and type(self.inner).__name__.startswith("Fused"):
            self.group[_STEP] = step
        elif step:
            on_device = self.group.get("fused") or self.group.get("capturable")
            state[_STEP] = torch.tensor(float(step), device=self.tensor.device if on_device else "cpu")
        else:
            self.group.pop(_STEP, None)


def _leaves(optimizer: Any) -> Iterator[Any]:
    if isinstance(optimizer, ChainedOptimizer) and type(optimizer) is ChainedOptimizer:
        for own in optimizer.chained_optimizers:
            yield from _leaves(own)
    elif isinstance(optimizer, ChainedOptimizer) or not isinstance(
        optimizer, MegatronOptimizer | torch.optim.Optimizer
    ):
        raise BridgeError(
            f"The state of a {type(optimizer).__name__} is not supported. Pass what get_megatron_optimizer returns "
            "for Adam or SGD, or one of torch's optimizers."
        )
    elif _inner(optimizer) is not None:
        yield optimizer


def _inner(leaf: Any) -> Any:
    return leaf.optimizer if isinstance(leaf, MegatronOptimizer) else leaf


def algorithms(optimizer: Any) -> set[str]:
    """A fused optimizer can go on from torch's, and the other way round."""
    return {type(_inner(leaf)).__name__.removeprefix("Fused").replace("AdamW", "Adam") for leaf in _leaves(optimizer)}


def other_settings(optimizer: Any, run: Run) -> list[str]:
    """A warning for each of Adam's settings that differs from those of a converted run. The optimizer keeps its own."""
    groups, warnings = [group for leaf in _leaves(optimizer) for group in _inner(leaf).param_groups], []
    for key in ("betas", "eps", "weight_decay"):
        # The largest, since some groups have no decay.
        had = max(run.values_of(key).values(), default=None)
        has = max((tuple(g[key]) if key == "betas" else g[key] for g in groups if key in g), default=had)
        if had is not None and has != had:
            warnings.append(f"The run had {key} {had}, and this optimizer goes on with {has}. Make it as the run did.")
    return warnings


def loss_scalers(optimizer: Any) -> list[Any]:
    return [leaf.grad_scaler for leaf in _leaves(optimizer) if getattr(leaf, "grad_scaler", None)]


def find_stepped(optimizer: Any, tensors: Mapping[Name, torch.Tensor]) -> Iterator[Stepped]:
    names = {id(tensor): name for name, tensor in tensors.items()}
    for leaf in _leaves(optimizer):
        for setting in (name for name in _UNSUPPORTED if getattr(getattr(leaf, "config", None), name, False)):
            raise BridgeError(f"The state of an optimizer with {setting} is not supported. Make it without that.")
        inner, is_split = _inner(leaf), hasattr(leaf, "model_param_gbuf_map")
        parameters = {
            id(stepped): parameter
            for ours, theirs in _PAIRS
            for groups in zip(getattr(leaf, ours, ()), getattr(leaf, theirs, ()), strict=True)
            for parameter, stepped in zip(*groups, strict=True)
        }
        for group in inner.param_groups:
            for tensor in group["params"]:
                parameter = parameters.get(id(tensor), tensor)
                if id(parameter) not in names:
                    raise BridgeError("The optimizer has a parameter that is not this model's. Pass the model's own.")
                start = leaf._get_model_param_range_map(parameter)["param"].start if is_split else 0
                span, is_copy = range(start, start + tensor.numel()), tensor.dtype != parameter.dtype
                if parameter.requires_grad and span:
                    yield Stepped(names[id(parameter)], span, tensor, is_copy, is_split, inner, group)

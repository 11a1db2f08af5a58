"""What one model computed, stage by stage."""

import ctypes
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mcore_bridge.checkpoints.checkpoint import Checkpoint

EMBEDDING, LOGITS = "the embedding", "the output layer"

# Each stage's output as [tokens, width], in float32 on the CPU.
Trace = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Subject:
    """One side of a check."""

    checkpoint: Checkpoint
    adapters: Sequence[Path] = ()  # PEFT folders, for peft to put on a Hugging Face checkpoint
    round_to: str | None = None  # the dtype that the other side was cast to, since that rounding is wanted
    original: Checkpoint | None = None  # what the user named, if `checkpoint` is a copy or a view of it
    unchecked: Sequence[str] = ()  # what running `checkpoint` in its place cannot show

    @property
    def shown(self) -> Checkpoint:
        return self.original or self.checkpoint


@dataclass(frozen=True)
class Run:
    """What both sides are run with."""

    tokens: list[int]
    dtype: torch.dtype
    tolerance: float
    streamed: bool
    images: Mapping[str, torch.Tensor] | None = None
    trust_remote_code: bool = False
    engine_rounds: bool = False  # Transformer Engine's products would use TF32, so none may be used


def layer_name(index: int) -> str:
    return f"layer {index}"


def record(trace: Trace, name: str, module: Any, collect: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
    def hook(_module: Any, _inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        trace[name] = flatten(collect(hidden) if collect else hidden)

    module.register_forward_hook(hook)


def flatten(hidden: torch.Tensor) -> torch.Tensor:
    """The batch is one sequence, so it does not matter which of the first two axes counts it."""
    hidden = hidden.flatten(2) if hidden.ndim > 3 else hidden  # A token's residual streams lie side by side.
    return hidden.detach().reshape(-1, hidden.shape[-1]).to("cpu", torch.float32, copy=True)


def token_errors(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Each token's error.

    Relative to each token's own size, since a few huge activations would hide a fault in all the others.
    """
    return (expected - actual).abs().amax(-1) / expected.abs().amax(-1).clamp_min(1e-30)


def round_weights(parameters: Iterable[torch.Tensor], dtype: str | None, offset: float = 0.0) -> None:
    """Round the parameters as a narrower dtype would.

    `offset` is what the parameters hold in addition to the values that are rounded.
    """
    for parameter in parameters if dtype else ():
        values = (parameter.double() - offset).float() if offset else parameter
        rounded = values.to(getattr(torch, str(dtype)))
        parameter.detach().copy_(rounded.float() + offset if offset else rounded)


@contextmanager
def collecting_only_the_new() -> Iterator[None]:
    """Keep the collector from what exists by now. It would walk all of the libraries again after every layer."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def release_memory() -> None:
    """Give freed memory back to the system. Modules sit in reference cycles, and glibc keeps what was freed."""
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

"""What one model computed, stage by stage."""

from collections.abc import Callable
from typing import Any

import torch

EMBEDDING, LOGITS = "the embedding", "the output layer"

# Each stage's output as [tokens, width], in float32 on the CPU.
Trace = dict[str, torch.Tensor]


def layer_name(index: int) -> str:
    return f"layer {index}"


def record(trace: Trace, name: str, module: Any, collect: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
    def hook(_module: Any, _inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        trace[name] = flatten(collect(hidden) if collect else hidden)

    module.register_forward_hook(hook)


def flatten(hidden: torch.Tensor) -> torch.Tensor:
    """The batch is one sequence, so it does not matter which of the first two axes counts it."""
    return hidden.detach().reshape(-1, hidden.shape[-1]).to("cpu", torch.float32, copy=True)


def round_weights(module: torch.nn.Module, dtype: torch.dtype) -> None:
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(parameter.to(dtype))

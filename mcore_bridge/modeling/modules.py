"""The small parts that stock megatron-core lacks. They plug in through its layer specs and hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.spec_utils import ModuleSpec

from mcore_bridge.architecture.definition import Head, Multipliers
from mcore_bridge.errors import BridgeError


class ScaledResidual:
    """Megatron's bias-dropout-add, with the branch multiplied first."""

    def __init__(self, multiplier: float) -> None:
        self._multiplier = multiplier

    @classmethod
    def spec(cls, multiplier: float) -> ModuleSpec:
        return ModuleSpec(module=cls, params={"multiplier": multiplier})

    def __call__(self, training: bool, fused: bool) -> Callable[..., torch.Tensor]:
        return partial(self._add, get_bias_dropout_add(training, fused))

    def _add(self, add: Callable[..., torch.Tensor], branch: Any, residual: torch.Tensor, prob: float) -> torch.Tensor:
        output, bias = branch
        return add(((output if bias is None else output + bias) * self._multiplier, None), residual, prob)


def replicated(module: Any, config: Any) -> Any:
    """Marks a module that every tensor-parallel rank has whole, so that Megatron sums the gradients of its tokens."""
    for parameter in module.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return module


class LinearWithExtraState(torch.nn.Linear):
    """It asks a checkpoint for the empty `_extra_state` that Megatron's linear layers have."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: Any) -> None:
        pass


def whole_linear(inputs: int, outputs: int, config: Any, kind: type = torch.nn.Linear) -> torch.nn.Linear:
    """A linear layer without a bias that tensor parallelism does not split."""
    linear = torch.nn.utils.skip_init(kind, inputs, outputs, bias=False, dtype=config.params_dtype)
    if config.perform_initialization:
        config.init_method(linear.weight)
    return replicated(linear, config)


class DuplicatedLinear(torch.nn.Module):
    """As Transformer Engine's layer of which each tensor-parallel rank has all."""

    def __init__(self, inputs: int, outputs: int, config: Any, init_method: Any, **_: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        if config.perform_initialization:
            init_method(self.weight)
        # Tells Megatron to sum this gradient over the ranks that share the sequence.
        vars(self.weight).update(sequence_parallel=config.sequence_parallel)

    def forward(self, values: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.nn.functional.linear(values, self.weight), None

    def get_extra_state(self) -> None:
        """Megatron's own layer saves such an object, and so asks for one."""

    def set_extra_state(self, state: Any) -> None:
        pass


def soft_cap(values: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.tanh(values / cap) * cap


def scale_embedding(multiplier: float, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output * multiplier


def finish_logits(scales: Multipliers, vocab_size: int, module: Any, inputs: Any, output: Any) -> Any:
    """Apply the model's last steps to the logits, and mask the padding.

    Padding rows must get no probability, or they shift every loss and log-probability.
    """
    logits, bias = output
    if scales.logits_divisor != 1:
        logits = logits / scales.logits_divisor
    if scales.logits_cap:
        logits = soft_cap(logits, scales.logits_cap)
    width = logits.shape[-1]
    first = 0 if width == module.output_size else module.tp_group.rank() * width
    if first + width > vocab_size:
        padding = torch.arange(first, first + width, device=logits.device) >= vocab_size
        # Finite even after a division by a temperature, so that an entropy is not 0 * inf.
        logits = logits.masked_fill(padding, max(torch.finfo(logits.dtype).min / 2, -1e9))
    return logits, bias


class ScoreHead(torch.nn.Linear):
    """Scores for each token, in the place of the output layer. Every tensor-parallel rank has all of it."""

    sequence_parallel, gather_output = False, True  # GPTModel reads these of its output layer.

    def __init__(self, config: Any, head: Head) -> None:
        super().__init__(config.hidden_size, head.labels, bias=head.per_token, dtype=config.params_dtype)
        self._gather = config.sequence_parallel
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        scores = super().forward(hidden)
        if self._gather:
            scores = gather_from_sequence_parallel_region(scores, tensor_parallel_output_grad=False)
        return scores, None


class AttentionWithoutContextParallelism(torch.nn.Module):
    """Lets a context-parallel model be built, loaded and exported where it cannot run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BridgeError("Context parallelism computes only with Transformer Engine. Set context_parallel_size=1.")

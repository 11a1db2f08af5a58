"""Norms for the local layer spec, and those that no spec of Megatron's has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


class Norm(torch.nn.Module):
    """A layer norm or RMS norm.

    Megatron's own local norms refuse sequence parallelism, zero-centred weights or, with Apex installed, RMS.
    """

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        zeros = partial(torch.zeros, hidden_size, dtype=config.params_dtype)
        self.weight = torch.nn.Parameter(zeros() if self.zero_centered else zeros() + 1)
        self.bias = torch.nn.Parameter(zeros()) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Tells Megatron to sum this gradient over the ranks that share the sequence.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        # In bfloat16, 1 + weight would lose most of the weight.
        values, weight = (hidden.float(), 1 + self.weight.float()) if self.zero_centered else (hidden, self.weight)
        if self.bias is None:
            return torch.nn.functional.rms_norm(values, weight.shape, weight, self.eps).type_as(hidden)
        bias = self.bias.type_as(weight)
        return torch.nn.functional.layer_norm(values, weight.shape, weight, bias, self.eps).type_as(hidden)


class NormOfEachStream(Norm):
    """A zero-centred RMSNorm of residual streams that lie side by side, each with weights of its own."""

    def __init__(self, config: Any, count: int) -> None:
        super().__init__(config, count * config.hidden_size, config.layernorm_epsilon)
        self._shape = (config.hidden_size,)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        streams = hidden.float().unflatten(-1, (-1, *self._shape))
        normed = torch.nn.functional.rms_norm(streams, self._shape, eps=self.eps).flatten(-2)
        return (normed * (1 + self.weight.float())).type_as(self.weight)


class NormAcrossHeads(torch.nn.Module):
    """One RMSNorm of all query heads or all key heads, which tensor parallelism spreads over ranks."""

    def __init__(self, config: Any, hidden_size: int, eps: float, heads: int, **_: Any) -> None:
        super().__init__()
        self.eps, self._channels = eps, heads * hidden_size
        own = self._channels // config.tensor_model_parallel_size
        self.weight = torch.nn.Parameter(torch.ones(own, dtype=config.params_dtype))
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        values = heads.flatten(-2).float()
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(values.square().sum(-1, keepdim=True))
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)  # Sums the gradient too.
        normed = values * torch.rsqrt(squares / self._channels + self.eps) * self.weight
        return normed.type_as(heads).view(heads.shape)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"weight": 0},
            sharded_offsets,
            tp_group=parallel_state.get_tensor_model_parallel_group(),
            dp_cp_group=metadata["dp_cp_group"],
        )


class NormedResidual(torch.nn.Module):
    """Megatron's bias-dropout-add, with a norm of the branch first."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, training: bool, fused: bool) -> Callable[..., torch.Tensor]:
        return partial(self._add, get_bias_dropout_add(training, fused))

    def _add(self, add: Callable[..., torch.Tensor], branch: Any, residual: torch.Tensor, prob: float) -> torch.Tensor:
        output, bias = branch
        return add((self.norm(output if bias is None else output + bias), None), residual, prob)

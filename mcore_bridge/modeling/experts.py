"""Experts as two grouped matrix multiplies, for where Transformer Engine's are not to be had."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint

from mcore_bridge.modeling.ranks import device


def grouped_linear(tokens: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Apply each expert's weight to its tokens.

    `weight` is [experts, out, in], and `counts` tells how many consecutive tokens each expert has.
    """
    aligned = all(size * weight.itemsize % 16 == 0 for size in weight.shape[1:])
    if aligned and len(tokens) and _has_kernel(weight.device, weight.dtype):
        ends = counts.cumsum(0).to(tokens.device, torch.int32, non_blocking=True)
        return torch._grouped_mm(tokens.contiguous(), weight.mT, offs=ends)
    parts = zip(tokens.split(counts.tolist()), weight.unbind(), strict=True)
    return torch.cat([torch.nn.functional.linear(part, matrix) for part, matrix in parts])


@cache
def _has_kernel(where: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has a grouped matmul for this case.

    It depends on torch's version, the device's generation and the dtype.
    """
    try:
        weight = torch.zeros(1, 16, 16, device=where, dtype=dtype)
        torch._grouped_mm(weight[0], weight.mT, offs=torch.tensor([16], device=where, dtype=torch.int32))
    except (AttributeError, RuntimeError):
        return False
    return True


class GroupedLinear(torch.nn.Module):
    """One linear layer of all the local experts, in one parameter. `split_axis` is expert TP's."""

    def __init__(
        self, config: Any, shape: tuple[int, int, int], split_axis: int, init: Callable[..., Any], group: Any
    ) -> None:
        super().__init__()
        self.split_axis = split_axis
        where = torch.device("cpu") if config.use_cpu_initialization else device()
        empty = partial(torch.empty, dtype=config.params_dtype, device=where)
        self.weight = torch.nn.Parameter(empty(shape))
        self.bias = torch.nn.Parameter(empty(shape[:2]).zero_()) if config.add_bias_linear else None
        if config.perform_initialization and config.use_cpu_initialization:
            for rank in range(group.size()):  # The ranks have one seed, so each draws all parts and keeps its own.
                init(self.weight if rank == group.rank() else empty(shape))
        elif config.perform_initialization:
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                init(self.weight)
        for parameter in self.parameters():
            vars(parameter).update(tensor_model_parallel=True, partition_dim=-1, partition_stride=1)

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        output = grouped_linear(tokens, self.weight, counts)
        if self.bias is None:
            return output
        return output + self.bias.repeat_interleave(counts.to(output.device), 0, output_size=len(output))


class GroupedExperts(MegatronModule):
    """Takes `SequentialMLP`'s place in a layer spec, and has its keys in a checkpoint."""

    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__(config=config)
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group, self.dp_group = pg_collection.ep, pg_collection.expt_tp, pg_collection.expt_dp
        hidden = config.moe_latent_size or config.hidden_size
        channels = config.moe_ffn_hidden_size // self.tp_group.size()
        rows = 2 * channels if config.gated_linear_unit else channels
        self.linear_fc1 = GroupedLinear(config, (num_local_experts, rows, hidden), 0, config.init_method, self.tp_group)
        self.linear_fc2 = GroupedLinear(
            config, (num_local_experts, hidden, channels), 1, config.output_layer_init_method, self.tp_group
        )
        self._register_load_state_dict_pre_hook(_drop_placeholders)

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor, probs: torch.Tensor) -> tuple[torch.Tensor, None]:
        output = self.linear_fc2(self._activate(self.linear_fc1(tokens, counts)), counts)
        return (output * probs.unsqueeze(-1)).to(tokens.dtype), None

    def _activate(self, values: torch.Tensor) -> torch.Tensor:
        if not self.config.gated_linear_unit:
            return self.config.activation_func(values)
        gate, up = values.chunk(2, dim=-1)
        if (limit := self.config.activation_func_clamp_value) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if self.config.glu_linear_offset:
            up = up + self.config.glu_linear_offset
        return self.config.activation_func(gate) * up

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        singleton = (metadata or {}).get("singleton_local_shards", False)
        state = {}
        for name, split_axis, gated in (("linear_fc1", 0, self.config.gated_linear_unit), ("linear_fc2", 1, False)):
            for kind, parameter in getattr(self, name).named_parameters(recurse=False):
                axis = split_axis if split_axis < parameter.dim() - 1 else None
                key = f"{prefix}experts.{name}.{kind}"
                state[f"{prefix}{name}.{kind}"] = self.shard(key, parameter, sharded_offsets, axis, gated, singleton)
            for expert in range(self.num_local_experts):
                key, offsets = self._place(f"{prefix}experts.{name}._extra_state", sharded_offsets, expert, singleton)
                replica = (0, self.tp_group.rank(), self.dp_group.rank())
                state[f"{prefix}{name}._extra_state{expert}"] = make_sharded_object_for_checkpoint(
                    None, key, offsets, replica
                )
        return state

    def shard(
        self, key: str, parameter: torch.Tensor, offsets: Any, axis: int | None, gated: bool, singleton: bool = False
    ) -> ShardedTensorFactory:
        """A parameter whose first axis counts the local experts. Expert TP splits each expert's `axis`."""
        rank, size, halves = self.tp_group.rank(), self.tp_group.size(), 2 if gated else 1

        def build(key: str, tensor: torch.Tensor, replica: Any, flattened_range: Any) -> list[ShardedTensor]:
            pieces = []
            for expert, half in itertools.product(range(self.num_local_experts), range(halves)):
                name, outer = self._place(key, offsets, expert, singleton)
                cut = (rank, size) if singleton else (half * size + rank, halves * size)
                inner = [] if axis is None else [(len(outer) + axis, *cut)]
                name += ("_w", "_v")[half] if gated and singleton else ""
                data = tensor.detach()[expert].chunk(halves)[half]
                pieces.append(
                    ShardedTensor.from_rank_offsets(
                        name, data, *outer, *inner, replica_id=replica, prepend_axis_num=len(outer)
                    )
                )
            return pieces

        def merge(pieces: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(pieces).unflatten(0, (self.num_local_experts, -1))

        return ShardedTensorFactory(
            key, parameter, build, merge, (0, rank if axis is None else 0, self.dp_group.rank())
        )

    def _place(self, key: str, offsets: Any, local_expert: int, singleton: bool) -> tuple[str, Any]:
        expert = self.ep_group.rank() * self.num_local_experts + local_expert
        if singleton:
            return key.replace("experts.experts.", f"experts.experts.{expert}."), offsets
        return key, (*offsets, (len(offsets), expert, self.ep_group.size() * self.num_local_experts))


def _drop_placeholders(state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Keep the `_extra_state` objects out of a load.

    The `_extra_state` objects are saved only because stock experts ask for them.
    """
    for key in [key for key in state if key.startswith(prefix) and "._extra_state" in key]:
        del state[key]

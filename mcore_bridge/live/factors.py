"""The trainable LoRA factors of one live layer, split over the ranks as its weight is."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from mcore_bridge.live.numbers import magnitude
from mcore_bridge.live.shards import Shard
from mcore_bridge.lora.live_plan import Target
from mcore_bridge.modeling.experts import grouped_linear
from mcore_bridge.modeling.gradients import with_summed_gradient


@dataclass(frozen=True)
class Host:
    """One matrix of a live layer: the layer's only one, or one expert's."""

    target: Target
    shards: Sequence[Shard]  # of its weight, in the order of their rows

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([np.asarray(shard.box[-2]) for shard in self.shards])

    @property
    def split_axis(self) -> int | None:
        """As the layer itself tells it: Transformer Engine duplicates some that the local spec splits."""
        rows, columns = self.target.linear.rule.shape
        return 0 if len(self.rows) < rows else 1 if len(self.shards[0].box[-1]) < columns else None


class Factors(torch.nn.Module):
    """The LoRA factors of one layer.

    `lora_A` is [matrices, rank, in] and `lora_B` is [matrices, out, rank], split as the base weight is.
    """

    def __init__(self, hosts: Sequence[Host], like: torch.Tensor, config: Any, dropout: float, seed: int) -> None:
        super().__init__()
        self.hosts, self.dropout, self.enabled = hosts, dropout, True
        target, rule = hosts[0].target, hosts[0].target.linear.rule
        self.expert, self.split_axis = rule.expert is not None, hosts[0].split_axis
        # Every rank's copy of a tower sees all of the images, and gets the whole gradient.
        self.sequence_parallel = config.sequence_parallel and not (self.expert or target.linear.in_tower)
        a = torch.stack([self._initial_a(host, seed) for host in hosts]).to(like.device, like.dtype)
        self.lora_A = torch.nn.Parameter(a)
        self.lora_B = torch.nn.Parameter(a.new_zeros(len(hosts), len(hosts[0].rows), target.rank))
        # Each row's scale in the columns of its own site, and zero elsewhere: q, k and v train apart, as in peft.
        self.gains: torch.Tensor
        self.register_buffer("gains", torch.from_numpy(target.gains()[hosts[0].rows]).to(like.device), persistent=False)
        for parameter, split in ((self.lora_A, self.split_axis == 1), (self.lora_B, self.split_axis == 0)):
            # The gradient norm counts an unmarked parameter on TP rank 0 alone, which lacks other ranks' experts.
            counted = split or (self.expert and self._group().rank() == 0)
            marks = {"allreduce": getattr(like, "allreduce", True), "tensor_model_parallel": counted}
            vars(parameter).update(marks, partition_dim=-1, partition_stride=1)

    @staticmethod
    def _initial_a(host: Host, seed: int) -> torch.Tensor:
        """The initial `lora_A`. peft's distribution, drawn whole, so that it does not depend on the parallel sizes."""
        target, columns = host.target, host.shards[0].box[-1]
        generator = torch.Generator().manual_seed(
            seed + zlib.crc32(f"{target.key}/{target.linear.rule.expert}".encode())
        )
        fan_in = target.linear.rule.shape[1]
        a = (2 * torch.rand(target.rank, fan_in, generator=generator, device="cpu") - 1) / math.sqrt(fan_in)
        return a[:, columns.start : columns.stop]

    def _group(self) -> Any:
        return (
            parallel_state.get_expert_tensor_parallel_group()
            if self.expert
            else parallel_state.get_tensor_model_parallel_group()
        )

    def forward(self, x: torch.Tensor, counts: Any = None) -> torch.Tensor:
        """This rank's part of the layer's output, in the form that the layer itself returns it."""
        a: torch.Tensor = self.lora_A
        group, b = self._group(), (self.lora_B * self.gains).to(self.lora_B.dtype)
        summed = partial(with_summed_gradient, group=group)
        # Each rank draws its own dropout mask, also where all have the same input.
        own_masks = (
            self.training and self.dropout > 0 and self.split_axis == 0 and not (self.expert or self.sequence_parallel)
        )
        if own_masks:
            x, a = summed(x), summed(a)
        if self.expert or self.sequence_parallel:
            # The ranks see different tokens or channels, so a factor that all hold needs its gradients summed.
            a = a if self.split_axis == 1 else summed(a)
            b = b if self.split_axis == 0 else summed(b)
        x = torch.nn.functional.dropout(x, self.dropout, self.training).to(a.dtype)
        if counts is not None:
            counts = torch.as_tensor(counts)
            return grouped_linear(grouped_linear(x, a, counts), b, counts)
        hidden = torch.nn.functional.linear(x, a[0])
        if self.split_axis == 0 and not (
            self.expert or own_masks
        ):  # Experts leave all communication to their dispatcher.
            gather = partial(tensor_parallel.gather_from_sequence_parallel_region, group=group)
            hidden = gather(hidden) if self.sequence_parallel else summed(hidden)
        elif self.split_axis == 1 and not self.expert:
            scatter, reduce = (
                tensor_parallel.reduce_scatter_to_sequence_parallel_region,
                tensor_parallel.reduce_from_tensor_model_parallel_region,
            )
            hidden = (scatter if self.sequence_parallel else reduce)(hidden, group=group)
        return torch.nn.functional.linear(hidden, b[0])

    def change(self, matrix: int) -> torch.Tensor:
        """What merging adds to this rank's part of one weight. It needs no other rank."""
        gains = torch.from_numpy(self.hosts[0].target.gains()[self.hosts[0].rows]).to(self.lora_B.device)
        return (self.lora_B.detach()[matrix].float() * gains) @ self.lora_A.detach()[matrix].float()

    def largest_change(self) -> torch.Tensor:
        """A bound on what the adapter adds to a weight, doubled to leave room for rounding."""
        gain = max(map(abs, self.hosts[0].target.scales))
        return 2 * gain * self.lora_A.shape[1] * magnitude(self.lora_A.detach()) * magnitude(self.lora_B.detach())

    def sharded_state_dict(self, prefix: str) -> dict[str, Any]:
        data = (
            parallel_state.get_expert_data_parallel_rank()
            if self.expert
            else parallel_state.get_data_parallel_rank(True)
        )
        state = {}
        for factor, parameter, axis in (("A", self.lora_A, 1), ("B", self.lora_B, 0)):
            replica = (0, 0 if self.split_axis == axis else self._group().rank(), data)
            merge = partial(_merge_pieces, parameter.shape)
            key = self.hosts[0].target.factor_key(factor)
            state[f"{prefix}lora_{factor}"] = ShardedTensorFactory(
                key, parameter, partial(self._pieces, factor), merge, replica
            )
        return state

    def _pieces(self, factor: str, key: str, tensor: torch.Tensor, replica: Any, _: Any) -> list[ShardedTensor]:
        pieces = []
        for host, matrix in zip(self.hosts, tensor.detach(), strict=True):
            axis, shards = (-1, host.shards[:1]) if factor == "A" else (-2, host.shards)
            for shard, data in zip(shards, matrix.chunk(len(shards)), strict=True):
                outer = [(n, span.start, shard.info.shape[n]) for n, span in enumerate(shard.box[:-2])]
                span = shard.box[axis]
                cut = (len(shard.box) + axis, span.start // len(span), shard.info.shape[axis] // len(span))
                pieces.append(
                    ShardedTensor.from_rank_offsets(
                        key, data, *outer, cut, replica_id=replica, prepend_axis_num=len(outer)
                    )
                )
        return pieces


def _merge_pieces(shape: torch.Size, pieces: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(pieces).view(shape)

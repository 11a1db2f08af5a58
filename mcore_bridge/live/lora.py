"""Trainable LoRA factors on a live model's linear layers.

The factors live in one module of their own, and hooks add their output. The base layers keep their
names, their types and their checkpoint keys, whichever layer spec built them.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError
from mcore_bridge.live.numbers import magnitude
from mcore_bridge.live.shards import SUSPENDED, Shard
from mcore_bridge.live.token_rows import TrainedRows, replace_output
from mcore_bridge.lora.live_plan import LivePlan, Target, Tokens
from mcore_bridge.modeling.experts import grouped_linear
from mcore_bridge.modeling.gradients import with_summed_gradient

ATTRIBUTE = "lora_factors"


@dataclass(frozen=True)
class _Host:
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

    def __init__(self, hosts: Sequence[_Host], like: torch.Tensor, config: Any, dropout: float, seed: int) -> None:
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
    def _initial_a(host: _Host, seed: int) -> torch.Tensor:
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


class AllFactors(torch.nn.ModuleList):
    def __init__(self, plan: LivePlan) -> None:
        super().__init__()
        self.plan = plan
        # For each base parameter: its factors, and which of their matrices lies where in it.
        self.changes: dict[str, list[tuple[int, int, Shard]]] = defaultdict(list)
        self.rows: dict[str, TrainedRows] = {}  # by their base parameter
        self.originals: dict[str, torch.Tensor] = {}  # of the tensors that are trained whole

    def follow_base(self, chunk: Any) -> None:
        """Take note of base weights that were just loaded."""
        self.originals = {name: tensor_in(chunk, name).detach().clone() for name in self.originals}
        for name, rows in self.rows.items():
            rows.follow(chunk.get_parameter(name))

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        modules: list[Any] = list(self)
        return {k: v for n, own in enumerate(modules) for k, v in own.sharded_state_dict(f"{prefix}{n}.").items()}

    def largest_change(self, name: str) -> torch.Tensor | int:
        """A bound on what merging adds to any element of a base parameter. It costs far less than merging."""
        modules: list[Any] = [self[module] for module in {module for module, _, _ in self.changes.get(name, ())}]
        rows = magnitude(self.rows[name].rows.detach()) if name in self.rows else 0
        return sum((factors.largest_change() for factors in modules), rows)

    def merged(self, name: str, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy of a base parameter with its adapter added in float32, and rounded once to `dtype`."""
        merged = parameter.to(dtype, copy=True)
        for module, matrix, first in self.changes.get(name, ()):
            factors: Any = self[module]
            change = factors.change(matrix)
            part = slice(first.start, first.start + change.numel())
            merged.view(-1)[part] = change.view(-1).add_(parameter.view(-1)[part])
        if name in self.rows:
            self.rows[name].merge_into(merged)
        return merged


def tensor_in(chunk: Any, name: str) -> torch.Tensor:
    """A parameter or a buffer."""
    module, _, own = name.rpartition(".")
    return getattr(chunk.get_submodule(module), own)


def adapters_of(chunks: Sequence[Any]) -> list[tuple[Any, AllFactors]]:
    return [(chunk, getattr(chunk, ATTRIBUTE)) for chunk in chunks if hasattr(chunk, ATTRIBUTE)]


@contextmanager
def disabled(chunks: Sequence[Any]) -> Iterator[None]:
    """Within the block the chunks compute their base model. No weight is copied."""
    with ExitStack() as restoring:
        for chunk, factors in adapters_of(chunks):
            changes: list[tuple[Any, str, Any]] = [(module, "enabled", False) for module in factors]
            changes.append((chunk, SUSPENDED, True))
            changes += ((tensor_in(chunk, name), "data", values) for name, values in factors.originals.items())
            for owner, attribute, value in changes:
                restoring.callback(setattr, owner, attribute, getattr(owner, attribute, False))
                setattr(owner, attribute, value)
        yield


def require_supported(chunks: Sequence[Any], plan: LivePlan) -> None:
    """Refuses the settings under which a hook would not run, or would repeat the layer's communication."""
    config = chunks[0].config
    mlps = [t.key for t in plan.targets.values() if "linear_fc" in t.linear.module and not t.linear.in_tower]
    # In version 0.16 the layer spec alone chooses the fused MLP.
    fused = any(type(module).__name__ == "TEFusedMLP" for chunk in chunks for module in chunk.modules())
    if mlps and (fused or getattr(config, "use_transformer_engine_op_fuser", False)):
        raise BridgeError(
            f"With use_transformer_engine_op_fuser, an adapter on {mlps[0]} would never run. "
            "Build the model without it, or target no MLP and no expert."
        )
    shared = [key for key in mlps if ".shared_experts." in key]
    if shared and config.moe_shared_expert_overlap and config.tensor_model_parallel_size > 1:
        raise BridgeError(
            f"With moe_shared_expert_overlap and tensor parallelism, an adapter on {shared[0]} would gather its "
            "input twice. Build the model without the overlap, or target no shared expert."
        )


def attach(chunks: Sequence[Any], local: Sequence[Shard], plan: LivePlan, seed: int) -> None:
    """Freeze the model, and add the plan's factors to the layers that this rank has."""
    layers: dict[tuple[int, str], dict[Target, list[Shard]]] = defaultdict(lambda: defaultdict(list))
    for shard in local:
        expert = shard.box[0].start if len(shard.box) == 3 else None
        if target := plan.targets.get((shard.key, expert)):
            layers[shard.parameter[0], shard.parameter[1].rpartition(".")[0]][target].append(shard)
    for chunk in chunks:
        chunk.requires_grad_(False)
        if not any(key.endswith(".expert_bias") for key in plan.trained_whole):
            chunk.config.moe_router_bias_update_rate = 0.0  # It moves without a gradient, and no adapter would hold it.
        chunk.add_module(ATTRIBUTE, AllFactors(plan))
        if chunk.config.recompute_granularity == "full":  # Recomputation needs an input that has a gradient.
            chunk.decoder.register_forward_pre_hook(_with_gradient, with_kwargs=True)
    for shard in local:
        chunk, name = chunks[shard.parameter[0]], shard.parameter[1]
        if shard.key in plan.trained_whole:
            tensor = tensor_in(chunk, name).requires_grad_(not shard.key.endswith(".expert_bias"))
            getattr(chunk, ATTRIBUTE).originals[name] = tensor.detach().clone()
        elif shard.key in plan.tokens:
            _attach_rows(chunk, shard, plan.tokens[shard.key], plan.sites.model.arch)
    for (number, name), matrices in layers.items():
        _attach_to_layer(chunks[number], name, matrices, plan.dropout, seed)


def _attach_to_layer(chunk: Any, name: str, matrices: Mapping[Target, list[Shard]], dropout: float, seed: int) -> None:
    hosts = [_Host(target, sorted(shards, key=lambda shard: shard.start)) for target, shards in matrices.items()]
    hosts.sort(key=lambda host: host.target.linear.rule.expert or 0)
    layer, everything = chunk.get_submodule(name), getattr(chunk, ATTRIBUTE)
    factors = Factors(hosts, chunk.get_parameter(hosts[0].shards[0].parameter[1]), chunk.config, dropout, seed)
    for matrix, host in enumerate(hosts):
        everything.changes[host.shards[0].parameter[1]].append((len(everything), matrix, host.shards[0]))
    everything.append(factors.train(chunk.training))
    if hosts[0].target.linear.is_router:
        layer.gating = partial(_gating, layer.gating, factors)
    else:
        layer.register_forward_hook(partial(_add_output, factors), prepend=True)  # Other hooks get the sum.


def _attach_rows(chunk: Any, shard: Shard, tokens: Tokens, arch: Architecture) -> None:
    name, everything, is_embedding = shard.parameter[1], getattr(chunk, ATTRIBUTE), tokens.linear.is_embedding
    stages = chunk.config.pipeline_model_parallel_size
    has_twin = bool(is_embedding and stages > 1 and (arch.tied_embeddings or arch.mtp_layers))
    rows = TrainedRows(tokens, shard, chunk.get_parameter(name), has_twin, has_twin and not chunk.pre_process)
    everything.append(rows.train(chunk.training))
    everything.rows[name] = rows
    layers = {chunk.get_submodule(name.rpartition(".")[0])}
    layers |= {chunk.output_layer} if arch.tied_embeddings and chunk.post_process and not arch.head else set()
    for layer in layers:
        layer.register_forward_hook(partial(replace_output, rows), prepend=True)


def _gating(base: Any, factors: Factors, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    logits = base(x, *args, **kwargs)
    return logits + factors(x) if factors.enabled else logits


def _add_output(factors: Factors, layer: Any, inputs: Any, output: Any) -> Any:
    if not factors.enabled:
        return output
    x = inputs[0]
    if hasattr(layer, "layer_norm_weight"):  # Transformer Engine has the norm inside the layer.
        x = _normed(x, layer)
    change = factors(x, inputs[1] if factors.expert and len(inputs) > 1 else None)
    return (output[0] + change, *output[1:]) if isinstance(output, tuple) else output + change


def _normed(x: torch.Tensor, layer: Any) -> torch.Tensor:
    # In bfloat16, 1 + weight would lose most of the weight.
    weight = layer.layer_norm_weight.float() + 1 if layer.zero_centered_gamma else layer.layer_norm_weight
    if layer.normalization == "RMSNorm":
        return torch.nn.functional.rms_norm(x.type_as(weight), weight.shape, weight, layer.eps)
    bias = layer.layer_norm_bias.type_as(weight)
    return torch.nn.functional.layer_norm(x.type_as(weight), weight.shape, weight, bias, layer.eps)


def _with_gradient(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    hidden = kwargs.get("hidden_states")
    if torch.is_grad_enabled() and hidden is not None and not hidden.requires_grad:
        return args, {**kwargs, "hidden_states": hidden.detach().requires_grad_()}
    return None

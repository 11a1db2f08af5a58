"""Puts an adapter on a live model, merges it, and turns it off.

The factors live in one module of their own, and hooks add their output. The base layers keep their
names, their types and their checkpoint keys, whichever layer spec built them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError
from mcore_bridge.live.factors import Factors, Host
from mcore_bridge.live.numbers import magnitude
from mcore_bridge.live.shards import SUSPENDED, Shard
from mcore_bridge.live.token_rows import TrainedRows, replace_output
from mcore_bridge.lora.live_plan import LivePlan, Target, Tokens

ATTRIBUTE = "lora_factors"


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
    is_wrapped = any(hasattr(parameter, "main_grad") for parameter in chunks[0].parameters())
    if is_wrapped and parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1:
        raise BridgeError(
            "The model is wrapped already, so the replicas' gradients of an adapter would never be reduced. Call "
            "add_lora before wrap."
        )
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
        if chunk.config.recompute_granularity:  # Recomputation needs an input that has a gradient.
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
    hosts = [Host(target, sorted(shards, key=lambda shard: shard.start)) for target, shards in matrices.items()]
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

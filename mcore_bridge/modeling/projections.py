"""Megatron's attention with a `linear_qkv` of other rows. All from the rope on is Megatron's own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.identity_op import IdentityOp

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.projections import BorrowedKeys, Projections
from mcore_bridge.modeling.blocks import Layer, layers_with


def complete_layer(block: Projections, layer: Layer) -> None:
    arch, parts, rows = layer.arch, layer.parts.self_attention.submodules, block.rows(layer.arch)
    parts.linear_qkv = _resized(parts.linear_qkv, arch.hidden_size, arch.kv_heads * sum(rows.values()))
    parts.linear_proj = _resized(parts.linear_proj, arch.heads * block.value_dim(arch), arch.hidden_size)
    if "k" not in rows:
        parts.k_layernorm = IdentityOp  # For None, version 0.21 would put a norm there.


def _resized(linear: Any, inputs: int, outputs: int) -> type:
    class Resized:
        def __new__(cls, _inputs: int, _outputs: int, **options: Any) -> Any:
            return linear(inputs, outputs, **options)

    return Resized


def complete_model(block: Projections, model: Any, arch: Architecture) -> None:
    lent: dict[int, tuple[torch.Tensor, ...]] = {}
    lenders = dict(zip(block.layers, block.lenders, strict=True)) if isinstance(block, BorrowedKeys) else {}
    for lender in set(lenders.values()):
        attention = model.decoder.layers[lender].self_attention
        attention.get_query_key_value_tensors = partial(_lend, lent, lender, attention.get_query_key_value_tensors)
    for index, layer in layers_with(block, model):
        own, attention = arch.at(index), layer.self_attention
        rows = block.rows(own)
        borrow = partial(lent.__getitem__, lenders[index]) if index in lenders else None
        attention.get_query_key_value_tensors = partial(_project, attention, rows, borrow)
        if "g" in rows:  # Megatron then asks for the gates, and applies them.
            attention.config = copy.copy(attention.config)
            attention.config.attention_output_gate = True
        if block.value_dim(own) < own.head_dim:
            attention.linear_proj.register_forward_pre_hook(partial(_unpadded, own.head_dim, block.value_dim(own)))


def _lend(lent: dict[int, Any], layer: int, project: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = project(*args, **kwargs)
    lent[layer] = tensors[1:3]
    return tensors


def _project(attention: Any, rows: dict[str, int], borrow: Any, hidden: torch.Tensor, *_: Any, **__: Any) -> Any:
    dim, groups = attention.hidden_size_per_attention_head, attention.num_query_groups_per_partition
    mixed = attention.linear_qkv(hidden)[0].unflatten(-1, (groups, -1))
    parts = dict(zip(rows, mixed.split(list(rows.values()), -1), strict=True))
    query = _through(attention.q_layernorm, parts["q"].flatten(-2).unflatten(-1, (-1, dim)))
    if borrow:
        return query, *borrow()
    # Padded to the keys' width, which every attention kernel takes.
    value = parts.get("v", parts["k"])
    value = torch.nn.functional.pad(value, (0, dim - value.shape[-1])).contiguous()
    gates = [parts["g"].flatten(-2).unsqueeze(-1).expand_as(query)] if "g" in parts else []
    return query, _through(attention.k_layernorm, parts["k"]), value, *gates


def _through(norm: Any, heads: torch.Tensor) -> torch.Tensor:
    return heads.contiguous() if norm is None else norm(heads.contiguous())


def _unpadded(width: int, kept: int, _linear: Any, inputs: Any) -> tuple[Any, ...]:
    return inputs[0].unflatten(-1, (-1, width))[..., :kept].flatten(-2).contiguous(), *inputs[1:]

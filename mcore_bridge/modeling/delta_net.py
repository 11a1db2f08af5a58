"""Megatron's gated delta net, also where flash-linear-attention's kernels cannot run."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.delta_net import DeltaNet
from mcore_bridge.modeling.blocks import Layer, layers_with
from mcore_bridge.modeling.norms import Norm
from mcore_bridge.modeling.packages import delta_net_modules


def complete_layer(block: DeltaNet, layer: Layer) -> None:
    parts, kind = layer.parts, delta_net_class(layer.config.params_dtype)
    if layer.on_engine:
        from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_gated_delta_net_module_spec

        parts.self_attention = get_gated_delta_net_module_spec(layer.config)
        parts.self_attention.module = kind
        return
    own = gated_delta_net.GatedDeltaNetSubmodules(
        in_proj=ColumnParallelLinear, out_norm=Norm, out_proj=RowParallelLinear
    )
    parts.self_attention = ModuleSpec(module=kind, submodules=own)
    parts.sharded_state_dict_keys_map["input_layernorm."] = "self_attention.in_proj.layer_norm_"


def complete_model(block: DeltaNet, model: Any, arch: Architecture) -> None:
    for _, layer in layers_with(block, model) if block.sigmoid_gate else ():
        layer.self_attention._apply_gated_norm = partial(_with_sigmoid_gate, layer.self_attention.out_norm)


def _with_sigmoid_gate(norm: Any, heads: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return (norm(heads) * gate.float().sigmoid().reshape(heads.shape)).type_as(heads)


def doubts(block: DeltaNet) -> Iterator[str]:
    if torch.cuda.is_available() and not gated_delta_net.HAVE_FLA:
        yield "The gated delta net runs in plain torch, which is slow. Install flash-linear-attention to train it."


def delta_net_class(dtype: torch.dtype) -> type:
    """The kernels need a GPU, and none of them computes in true float32."""
    fast = torch.cuda.is_available() and gated_delta_net.HAVE_FLA and dtype != torch.float32
    return gated_delta_net.GatedDeltaNet if fast else PlainDeltaNet


class PlainDeltaNet(gated_delta_net.GatedDeltaNet):
    """Takes Megatron's own path in plain torch.

    `deterministic_mode` chooses that path. Only this module gets it, since Transformer Engine's attention refuses it.
    """

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        config = copy.copy(config)
        config.deterministic_mode, config.gdn_kernel_backend = True, "torch"
        with ExitStack() as stack:
            for module in delta_net_modules():  # Megatron insists on the package even for this path.
                stack.enter_context(mock.patch.object(module, "HAVE_FLA", True, create=True))
            super().__init__(config, *args, **kwargs)

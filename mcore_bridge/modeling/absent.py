"""Layers that lack attention or an MLP."""

from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp

from mcore_bridge.architecture.layers import NoAttention
from mcore_bridge.modeling.blocks import Layer


def complete_layer(block: NoAttention, layer: Layer) -> None:
    parts = layer.parts
    if block.replaces == "attention":
        parts.input_layernorm, parts.self_attention, parts.self_attn_bda = IdentityOp, IdentityOp, IdentityFuncOp
    else:
        parts.pre_mlp_layernorm, parts.mlp, parts.mlp_bda = IdentityOp, IdentityOp, IdentityFuncOp

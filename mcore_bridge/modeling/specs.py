"""Megatron's layer specs, completed for an architecture."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import NoAttention, NoMlp
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.modeling import absent, blocks, modules
from mcore_bridge.modeling.attention import LatentAttentionWithPlainQueries, LocalAttention
from mcore_bridge.modeling.config import layer_config
from mcore_bridge.modeling.experts import GroupedExperts
from mcore_bridge.modeling.norms import Norm, NormAcrossHeads, NormedResidual
from mcore_bridge.modeling.rope import AttentionWithOwnRope
from mcore_bridge.modeling.router import Router


def block_spec(arch: Architecture, config: TransformerConfig, stage: int | None) -> Any:
    """The spec of this rank's layers of the decoder."""
    engine = _uses_engine(config)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(_stock(config), engine, config.normalization, vp_stage=stage)
    if not engine:
        block.layer_norm = Norm
    if layout := config.pipeline_model_parallel_layout:
        indices = layout.get_layer_id_list(layer_type=LayerType.decoder, vp_stage=stage)
    else:
        first = get_transformer_layer_offset(config, vp_stage=stage)
        indices = range(first, first + len(block.layer_specs))
    complete = _complete_half if arch.halved else _complete
    block.layer_specs = [complete(spec, arch, config, n) for n, spec in zip(indices, block.layer_specs, strict=True)]
    return block


def mtp_spec(arch: Architecture, config: TransformerConfig, stage: int | None) -> Any:
    """The spec of the layers for multi-token prediction, or None unless this stage has them."""
    if not config.mtp_num_layers:
        return None
    engine = _uses_engine(config)
    own = _stock(layer_config(config, arch, None))
    last = gpt_layer_specs.get_gpt_decoder_layer_specs(own, engine, config.normalization)[-1]
    decoder = TransformerBlockSubmodules([_complete(last, arch, config, None)])
    block = gpt_layer_specs.get_gpt_mtp_block_spec(config, decoder, engine, vp_stage=stage)
    for layer in (spec.submodules for spec in block.layer_specs) if block and not engine else ():
        layer.enorm = layer.hnorm = layer.layer_norm = Norm
    return block


def _uses_engine(config: TransformerConfig) -> bool:
    return config.transformer_impl == "transformer_engine"


def _stock(config: TransformerConfig) -> TransformerConfig:
    stock = copy.copy(config)
    # The local spec's own grouped experts need a CUDA extension, and newer versions have none.
    stock.moe_grouped_gemm = config.moe_grouped_gemm and _uses_engine(config)
    stock.experimental_attention_variant = None  # Megatron has such specs only for Transformer Engine.
    stock.enable_mhc_connections = False  # The hybrid model puts them around its layers.
    return stock


def _complete(spec: Any, arch: Architecture, config: TransformerConfig, index: int | None) -> Any:
    # Megatron gives all layers of a kind the same spec.
    layer = blocks.Layer(copy.deepcopy(spec), arch.at(index), layer_config(config, arch, index), index)
    if layer.config is not config:
        layer.spec.module, layer.spec.params["own_config"] = LayerWithOwnConfig, layer.config
    if not layer.on_engine:
        _complete_local_layer(layer.parts, layer.mlp_parts, layer.arch, config)
    _complete_attention(layer, arch)
    _complete_mlp(layer)
    _complete_residuals(layer)
    blocks.complete_layer(layer)
    return layer.spec


def _complete_half(spec: Any, arch: Architecture, config: TransformerConfig, number: int) -> Any:
    index, is_mlp = divmod(number, 2)
    half = blocks.Layer(_complete(spec, arch, config, index), arch, config, index)
    absent.complete_layer(NoAttention(()) if is_mlp else NoMlp(()), half)
    return half.spec


class LayerWithOwnConfig(TransformerLayer):
    def __init__(self, config: Any, *args: Any, own_config: Any, **kwargs: Any) -> None:
        super().__init__(own_config, *args, **kwargs)


def _complete_attention(layer: blocks.Layer, usual: Architecture) -> None:
    arch, attention = layer.arch, layer.parts.self_attention
    if arch.latent and not arch.latent.q_rank:
        attention.module = LatentAttentionWithPlainQueries
    if arch.norms.qk_across_heads:
        attention.submodules.q_layernorm = _across(arch.heads)
        attention.submodules.k_layernorm = _across(arch.kv_heads)
    if arch.window and arch.window.rope_theta and layer.index in arch.window.layers:
        attention.module, attention.params["rope"] = AttentionWithOwnRope, Rope(arch.window.rope_theta)
    elif (replace(arch.rope, skipped_layers=usual.rope.skipped_layers), arch.head_dim) != (usual.rope, usual.head_dim):
        attention.module, attention.params["rope"] = AttentionWithOwnRope, arch.rope


def _complete_mlp(layer: blocks.Layer) -> None:
    moe, mlp = layer.arch.moe, layer.mlp_parts
    if moe and hasattr(mlp, "experts") and (moe.routing.balancing_bias or moe.routing.groups):
        mlp.router = partial(Router, groups=moe.routing.groups)


def _complete_residuals(layer: blocks.Layer) -> None:
    arch, parts = layer.arch, layer.parts
    if arch.multipliers.residual != 1:
        parts.self_attn_bda = parts.mlp_bda = modules.ScaledResidual.spec(arch.multipliers.residual)
    if arch.norms.after:
        parts.self_attn_bda = parts.mlp_bda = ModuleSpec(module=NormedResidual, params={"config": layer.config})
        keys = {"self_attn_bda.norm.": "post_self_attn_layernorm.", "mlp_bda.norm.": "post_mlp_layernorm."}
        parts.sharded_state_dict_keys_map |= keys


def _across(heads: int) -> ModuleSpec:
    return ModuleSpec(module=NormAcrossHeads, params={"heads": heads})


def _complete_local_layer(layer: Any, mlp: Any, arch: Architecture, config: TransformerConfig) -> None:
    attention = layer.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm if arch.norms.before else IdentityOp
    if arch.qk_norm:
        attention.q_layernorm = attention.k_layernorm = Norm
    if arch.latent:
        attention.q_layernorm = attention.kv_layernorm = Norm
        attention.core_attention = LocalAttention
    if config.context_parallel_size > 1:
        attention.core_attention = modules.AttentionWithoutContextParallelism
    if config.moe_grouped_gemm and hasattr(mlp, "experts"):
        mlp.experts = GroupedExperts

"""Builds the real `GPTModel` for an architecture."""

import copy
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

from mcore_bridge.families.architecture import Architecture
from mcore_bridge.families.megatron_args import padded_vocab_size, to_args
from mcore_bridge.families.rope import Llama3Scaling
from mcore_bridge.runtime import modules
from mcore_bridge.runtime.experts import GroupedExperts
from mcore_bridge.runtime.ranks import device


def build_chunks(arch: Architecture, config: TransformerConfig) -> list[GPTModel]:
    """This rank's part of the model: one module per virtual pipeline stage."""
    virtual = config.virtual_pipeline_model_parallel_size
    stages: list[int | None] = [*range(virtual)] if virtual else [None]
    return [_build_chunk(arch, config, stage) for stage in stages]


def _build_chunk(arch: Architecture, config: TransformerConfig, stage: int | None) -> GPTModel:
    args = to_args(arch)
    model = GPTModel(
        config,
        _block_spec(arch, config, stage),
        vocab_size=padded_vocab_size(arch.vocab_size, config.tensor_model_parallel_size),
        max_sequence_length=arch.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=arch.tied_embeddings,
        position_embedding_type=args["position_embedding_type"],
        rotary_base=args["rotary_base"],
        seq_len_interpolation_factor=args["rotary_seq_len_interpolation_factor"],
        vp_stage=stage,
    )
    if isinstance(arch.rope.scaling, Llama3Scaling):
        # GPTModel passes on only the factor, and leaves the other three values at Llama 3.1's.
        rope = model.rotary_pos_emb
        rope.inv_freq = rope._apply_scaling(rope.inv_freq, **asdict(arch.rope.scaling))
    if model.pre_process and arch.multipliers.embedding != 1:
        model.embedding.register_forward_hook(partial(modules.scale_embedding, arch.multipliers.embedding))
    if model.post_process and arch.head:
        model.output_layer = modules.ScoreHead(config, arch.head)
    elif model.post_process:
        finish = partial(modules.finish_logits, arch.multipliers.logits_divisor, arch.vocab_size)
        model.output_layer.register_forward_hook(finish)
    return model.to(device())


def _block_spec(arch: Architecture, config: TransformerConfig, stage: int | None) -> Any:
    engine = config.transformer_impl == "transformer_engine"
    # The local spec's own grouped experts need a CUDA extension, and newer versions have none.
    stock = copy.copy(config)
    stock.moe_grouped_gemm = config.moe_grouped_gemm and engine
    block = get_gpt_decoder_block_spec(stock, engine, normalization="RMSNorm", vp_stage=stage)
    if not engine:
        block.layer_norm = modules.RMSNorm
    for layer in (spec.submodules for spec in block.layer_specs):
        if not engine:
            _complete_local_layer(layer, arch, config)
        if arch.multipliers.residual != 1:
            layer.self_attn_bda = layer.mlp_bda = modules.ScaledResidual.spec(arch.multipliers.residual)
    return block


def _complete_local_layer(layer: Any, arch: Architecture, config: TransformerConfig) -> None:
    attention = layer.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = modules.RMSNorm
    if arch.qk_norm:
        attention.q_layernorm = attention.k_layernorm = modules.RMSNorm
    if config.context_parallel_size > 1:
        attention.core_attention = modules.AttentionWithoutContextParallelism
    mlp = layer.mlp.keywords["submodules"] if isinstance(layer.mlp, partial) else layer.mlp.submodules
    if config.moe_grouped_gemm and hasattr(mlp, "experts"):
        mlp.experts = GroupedExperts


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)

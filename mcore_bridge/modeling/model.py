"""Builds the real `GPTModel`, or the real hybrid model, for an architecture."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig, multi_token_prediction

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.megatron_args import padded_vocab_size, to_args
from mcore_bridge.architecture.rope import Llama3Scaling, ProportionalScaling, YarnScaling
from mcore_bridge.modeling import blocks, modules, specs
from mcore_bridge.modeling.attention import cap_scores, honour_masks
from mcore_bridge.modeling.gradients import complete_gradients
from mcore_bridge.modeling.inputs import CheckedModel
from mcore_bridge.modeling.latent_experts import with_latent_projections
from mcore_bridge.modeling.packages import repair_missing_packages
from mcore_bridge.modeling.ranks import device
from mcore_bridge.modeling.rope import rotary_module
from mcore_bridge.modeling.vision import VisionLanguageModel

# In the local layer spec, and in Transformer Engine's.
_LATENT_NORMS = (".q_layernorm", ".kv_layernorm", ".linear_q_up_proj", ".linear_kv_up_proj")
# Megatron's learned positions and Transformer Engine's sinks, whatever the model's dtype.
MADE_IN_FLOAT32 = ("embedding.position_embeddings.weight", ".softmax_offset")


def build_chunks(arch: Architecture, config: TransformerConfig) -> list[GPTModel]:
    """This rank's part of the model: one module per virtual pipeline stage."""
    repair_missing_packages()
    virtual = config.virtual_pipeline_model_parallel_size
    stages: list[int | None] = [*range(virtual)] if virtual else [None]
    with with_latent_projections(config):
        chunks = [_build_chunk(arch, config, stage) for stage in stages]
    whole_latents = arch.latent and config.tensor_model_parallel_size > 1 and not config.sequence_parallel
    if arch.norms.qk_across_heads or whole_latents:
        config.qk_layernorm = False  # Or Megatron would sum these norms' gradients, as it must for norms of one head.
    return chunks


def _build_chunk(arch: Architecture, config: TransformerConfig, stage: int | None) -> GPTModel:
    args = to_args(arch)
    kind = partial(VisionLanguageModel, tower=arch.tower) if arch.tower else CheckedModel
    if arch.in_hybrid_model:
        from mcore_bridge.modeling.hybrid import build_hybrid  # Megatron's modules for it take a while to import.

        kind = partial(build_hybrid, arch=arch)
    model = kind(
        config,
        specs.block_spec(arch, config, stage),
        mtp_block_spec=specs.mtp_spec(arch, config, stage),
        vocab_size=padded_vocab_size(arch.vocab_size, config.tensor_model_parallel_size),
        max_sequence_length=arch.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=arch.tied_embeddings,
        position_embedding_type=args["position_embedding_type"],
        rotary_percent=args["rotary_percent"],
        rotary_base=args["rotary_base"],
        seq_len_interpolation_factor=args["rotary_seq_len_interpolation_factor"],
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        vp_stage=stage,
    )
    model.architecture = arch
    _complete_rope(model, arch)
    _complete_attention(model, arch)
    blocks.complete_model(model, arch)
    _complete_dtypes(model)
    _complete_routers(model)
    complete_gradients(model)
    if model.mtp_process and model.post_process and isinstance(model, GPTModel):
        model._postprocess = partial(_skip_mtp_without_labels, model, model._postprocess)
    if model.pre_process and arch.multipliers.embedding != 1:
        model.embedding.register_forward_hook(partial(modules.scale_embedding, arch.multipliers.embedding))
    if model.pre_process and arch.tower:
        model.embedding.register_forward_hook(model.merge_images)
    if model.post_process and arch.head:
        model.output_layer = modules.ScoreHead(config, arch.head)
    elif model.post_process:
        finish = partial(modules.finish_logits, arch.multipliers, arch.vocab_size)
        model.output_layer.register_forward_hook(finish)
    return model.to(device())


def _complete_rope(model: GPTModel, arch: Architecture) -> None:
    scaling, partly = arch.rope.scaling, arch.rope.fraction != 1
    if isinstance(scaling, Llama3Scaling | ProportionalScaling) or (isinstance(scaling, YarnScaling) and partly):
        model.rotary_pos_emb = rotary_module(arch.rope, model.config)


def _complete_attention(model: GPTModel, arch: Architecture) -> None:
    for name, module in model.named_modules():
        if name.endswith(".core_attention.scale_mask_softmax"):
            honour_masks(module)
        if arch.scores.cap and name.endswith(".scale_mask_softmax"):
            module.register_forward_pre_hook(partial(cap_scores, arch.scores.cap))
        if arch.latent and name.endswith(_LATENT_NORMS) and hasattr(module, "eps"):
            module.eps = arch.latent.norm_eps


def _complete_dtypes(model: GPTModel) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith(MADE_IN_FLOAT32):
            parameter.data = parameter.data.to(model.config.params_dtype)


def _complete_routers(model: GPTModel) -> None:
    for module in model.modules():
        if getattr(module, "enable_expert_bias", False):
            module._apply_expert_bias = partial(_count_without_padding, module._apply_expert_bias)


def _count_without_padding(count: Callable[..., None], routing: torch.Tensor, padding_mask: Any = None) -> None:
    """Version 0.16 would hold the tokens' mask against the experts' axis."""
    count(routing, padding_mask=None if padding_mask is None else padding_mask.reshape(-1, 1))


def _skip_mtp_without_labels(model: GPTModel, postprocess: Callable[..., Any], **inputs: Any) -> Any:
    """Run the layers for multi-token prediction only where they are used.

    Version 0.16 fails without labels. Newer ones would run those layers in vain, unless they train or generate.
    """
    can_do_without = hasattr(multi_token_prediction, "process_mtp_loss")
    of_use = torch.is_grad_enabled() or inputs.get("inference_context") is not None
    if inputs["labels"] is not None or (can_do_without and of_use):
        return postprocess(**inputs)
    return type(model)._postprocess(_without_mtp(model), **inputs | {"mtp_in_postprocess": False})


def _without_mtp(model: GPTModel) -> GPTModel:
    """The same modules under a config of its own. The real one is shared by all chunks and threads, and stays."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), config=copy.copy(model.config))
    view.config.mtp_num_layers = None
    return view


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)

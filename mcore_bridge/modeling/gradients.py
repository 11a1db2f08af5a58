"""Makes a split model's gradients, and their norm, those of the whole model. Megatron gets a few of them wrong."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

_DOWN_PROJECTIONS = (".linear_q_down_proj", ".linear_kv_down_proj")


def complete_gradients(model: Any) -> None:
    for name, module in model.named_modules():
        _mark(name, module, model.config)
        if model.config.tensor_model_parallel_size > 1:
            _add_missing_sums(name, module, model.config)


def _mark(name: str, module: Any, config: Any) -> None:
    """The gradient norm counts a parameter that is marked as split on every rank, and any other on one."""
    if name.endswith(".mlp.experts"):
        # Version 0.16 leaves Transformer Engine's unmarked, and reduces no copies that tensor parallelism makes.
        for parameter in module.parameters():
            _mark_as_expert(parameter, config)
    elif isinstance(module, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding):
        if module.weight is not None and not hasattr(module.weight, "partition_dim"):
            # Megatron marks a weight only while it initialises it.
            _mark_as_split(module.weight, int(isinstance(module, RowParallelLinear)))
    elif name.endswith(_DOWN_PROJECTIONS) and module.parallel_mode is None:
        module.weight.tensor_model_parallel = False  # Transformer Engine marks even a weight that it duplicates.
    elif isinstance(sinks := getattr(module, "softmax_offset", None), torch.nn.Parameter):
        _mark_as_split(sinks, 0)


def _mark_as_expert(parameter: Any, config: Any) -> None:
    """Tells Megatron over which ranks to reduce its gradient, and how to count it in the gradient norm."""
    if config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size != config.tensor_model_parallel_size:
        parameter.allreduce = False
    parameter.tensor_model_parallel = True


def _mark_as_split(parameter: torch.Tensor, axis: int) -> None:
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)


def _add_missing_sums(name: str, module: Any, config: Any) -> None:
    """Each rank applies these to its own heads, and so has only a part of their gradient."""
    if name.endswith(".linear_kv_down_proj"):
        module.register_forward_hook(partial(_share_rope_key, config))
    elif name.endswith(".out_norm") and not (
        config.sequence_parallel or hasattr(module.weight, "sum_gradients_across_tp_domain")
    ):
        module.weight.register_hook(lambda part: tensor_parallel.reduce_from_tensor_model_parallel_region(part.clone()))


def _share_rope_key(config: Any, _module: Any, _inputs: Any, output: Any) -> Any:
    """Latent attention's heads share the key's rope channels, which come last in this projection's output.

    Megatron sums their gradient over the ranks only if the output is whole and the sequence is split.
    """
    latents, bias = output
    if latents.shape[-1] < config.kv_lora_rank + config.qk_pos_emb_head_dim:
        latents = tensor_parallel.gather_from_tensor_model_parallel_region(latents)
        if config.sequence_parallel:
            latents = tensor_parallel.scatter_to_sequence_parallel_region(latents)
    if config.sequence_parallel:
        return latents, bias
    values, rope_key = latents.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], -1)
    return torch.cat([values, with_summed_gradient(rope_key)], -1), bias


def with_summed_gradient(tensor: torch.Tensor, group: Any = None) -> torch.Tensor:
    """The same values, whose gradient is summed over the tensor-parallel ranks, or over `group`."""
    copied = tensor_parallel.copy_to_tensor_model_parallel_region(tensor, group=group)
    if copied.requires_grad:  # Version 0.16 would sum a copy of a strided gradient, and then drop that copy.
        copied.register_hook(lambda gradient: gradient.contiguous())
    return copied

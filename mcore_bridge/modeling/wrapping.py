"""Puts a model into Megatron's wrappers for mixed precision and data parallelism, and hooks them into its schedule."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.config import require_fields
from mcore_bridge.modeling.cpu import cpu_support

# A rank then has only its own span of the reduced gradients, and an optimizer of whole tensors would step on the rest.
_WHOLE_TENSORS = (
    "The model was wrapped with use_distributed_optimizer=True, and its optimizer was made without. "
    "Give OptimizerConfig the same."
)


def wrap(chunks: Sequence[Any], options: Mapping[str, Any], finalize: Callable[..., None]) -> list[Any]:
    """`finalize` completes the gradients after the last backward pass of a step."""
    config = chunks[0].config
    if any(isinstance(chunk, DistributedDataParallel | Float16Module) for chunk in chunks):
        raise BridgeError("The model is wrapped already. Pass what build_model returned, and only once.")
    settings = _settings({"grad_reduce_in_fp32": config.bf16, **options})
    with cpu_support():
        wrapped = [
            # Later chunks' gradients are reduced while others compute, so buckets would gain them nothing.
            DistributedDataParallel(config, settings, _in_half_precision(chunk), disable_bucketing=number > 0)
            for number, chunk in enumerate(chunks)
        ]
    config.finalize_model_grads_func = partial(_finalize, wrapped, finalize)
    if settings.use_distributed_optimizer and parallel_state.get_data_parallel_world_size(True) > 1:
        _refuse_whole_tensors(wrapped)
    if settings.overlap_grad_reduce:
        config.no_sync_func = _for_the_schedule([chunk.no_sync for chunk in wrapped])
    if settings.overlap_param_gather and settings.align_param_gather:
        config.param_sync_func = _for_the_schedule([chunk.start_param_sync for chunk in wrapped])
    return wrapped


def _finalize(wrapped: Sequence[Any], finalize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if wrapped[0].ddp_config.use_distributed_optimizer:
        marks = (vars(parameter) for chunk in wrapped for parameter in chunk.parameters())
        if any(own.get("main_param") is not None and not own.get("main_param_sharded") for own in marks):
            raise BridgeError(_WHOLE_TENSORS)
    finalize(*args, **kwargs)


def _refuse_whole_tensors(wrapped: Sequence[Any]) -> None:
    """A float32 parameter shows no sign of its optimizer, so a hook on torch's steps looks while the model lives."""
    parameters = {id(parameter) for chunk in wrapped for parameter in chunk.parameters()}

    def look(optimizer: Any, *_: Any) -> None:
        if any(id(parameter) in parameters for group in optimizer.param_groups for parameter in group["params"]):
            raise BridgeError(_WHOLE_TENSORS)

    weakref.finalize(wrapped[0], register_optimizer_step_pre_hook(look).remove)


def _settings(options: Mapping[str, Any]) -> DistributedDataParallelConfig:
    require_fields(options, DistributedDataParallelConfig)
    if options.get("use_megatron_fsdp") or options.get("use_custom_fsdp"):
        raise BridgeError("FSDP parameters can be neither loaded nor exported. Use use_distributed_optimizer=True.")
    if options.get("overlap_param_gather") and not options.get("use_distributed_optimizer"):
        raise BridgeError("overlap_param_gather needs use_distributed_optimizer=True. Add that, or leave it out.")
    return DistributedDataParallelConfig(**options)


def _in_half_precision(chunk: Any) -> Any:
    """Megatron's wrapper would also round the buffers, such as routers' balancing biases and a tower's rope."""
    if not (chunk.config.bf16 or chunk.config.fp16):
        return chunk
    buffers = [(module, *named) for module in chunk.modules() for named in module.named_buffers(recurse=False)]
    halved = Float16Module(chunk.config, chunk)
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    return halved


def _for_the_schedule(functions: list[Any]) -> Any:
    return functions if len(functions) > 1 else functions[0]

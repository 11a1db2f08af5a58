"""Which part of which Megatron tensor each parameter of a live model is."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.distributed import DistributedDataParallel

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.boxes import Box, box_at, shape_of, volume
from mcore_bridge.mapping.dtypes import DTYPES, DType
from mcore_bridge.mapping.store import TensorInfo

SUSPENDED = "adapter_is_disabled"  # an attribute of a chunk
Name = tuple[int, str]  # a chunk's number, and a parameter's name in it
# Picks among the copies of a shard, which Megatron numbers by pipeline stage, tensor rank and data rank.
Replicas = Callable[[tuple[int, ...]], bool]


@dataclass(frozen=True, slots=True)
class Shard:
    """Which box of a Megatron tensor a parameter is. Holds no tensor, since wrappers and offloading move parameters."""

    key: str
    info: TensorInfo  # of the whole tensor
    box: Box
    parameter: Name
    start: int  # the shard is the flattened parameter from here on

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.detach().view(-1)[self.start : self.start + volume(self.box)].view(shape_of(self.box))


def dtype_of(tensor: torch.Tensor) -> DType:
    return DTYPES[str(tensor.dtype).removeprefix("torch.")]


def as_list(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple | torch.nn.ModuleList) else [models]


def unwrap(model: Any) -> Any:
    """The model inside `DistributedDataParallel`, `Float16Module` and their like."""
    while isinstance(getattr(model, "module", None), torch.nn.Module):
        model = model.module
    return model


def tensors_of(chunks: Sequence[Any]) -> dict[Name, torch.Tensor]:
    """The parameters and buffers as they are now. One that cannot be read as plain values is an error."""
    tensors = {}
    for number, chunk in enumerate(chunks):
        if getattr(chunk, SUSPENDED, False):
            raise BridgeError(
                "Within disable_adapter a model only computes. Load, export and save it outside the block."
            )
        for name, tensor in (*chunk.named_parameters(remove_duplicate=False), *chunk.named_buffers()):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise BridgeError(
                    f"{name} is a {type(tensor).__name__}, not a plain tensor. FP8 and FSDP parameters are not "
                    "supported: build the model without fp8_param, fp4_param and FSDP."
                )
            if tensor.is_meta or tensor.untyped_storage().nbytes() < tensor.nbytes:
                raise BridgeError(f"{name} has no memory: it is offloaded or on the meta device. Bring it back first.")
            tensors[number, name] = tensor
    return tensors


def sharded_metadata(numbered: bool) -> dict[str, Any]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"non_homogeneous_layers": numbered, "singleton_local_shards": False, "dp_cp_group": group}


def find_shards(chunks: Sequence[Any], chosen: Replicas = lambda _: True) -> list[Shard]:
    """This rank's shards, from the model's own sharded state dict, with numbered layers."""
    shards: list[Shard] = []
    for number, chunk in enumerate(chunks):
        tensors = {name: tensor for (_, name), tensor in tensors_of([chunk]).items()}
        names = {id(tensor): name for name, tensor in tensors.items()}
        unseen = {id(parameter) for parameter in chunk.parameters()}
        for key, entry in chunk.sharded_state_dict(metadata=sharded_metadata(numbered=True)).items():
            if isinstance(entry, ShardedTensor | ShardedTensorFactory) and not key.endswith("_extra_state"):
                name = names.get(id(entry.data), key)
                if name not in tensors:
                    raise BridgeError(f"The model's sharded state dict has {key}, which is none of its parameters.")
                unseen.discard(id(tensors[name]))
                shards += _shards_of(entry, (number, name), tensors[name], chosen)
        if unseen:
            raise BridgeError(f"The model's sharded state dict leaves out {some_of(names[i] for i in unseen)}.")
    return shards


def _shards_of(entry: Any, name: Name, parameter: torch.Tensor, chosen: Replicas) -> Iterator[Shard]:
    pieces = nested_values({"built": entry.build()}) if isinstance(entry, ShardedTensorFactory) else [entry]
    for piece in pieces:
        start = (piece.data.data_ptr() - parameter.data_ptr()) // parameter.itemsize
        if not (parameter.is_contiguous() and piece.data.is_contiguous() and 0 <= start < parameter.numel()):
            raise BridgeError(
                f"{name[1]} is rearranged on its way to a checkpoint, as in the legacy GroupedMLP. Build the model "
                "with Transformer Engine's grouped experts, with SequentialMLP or with Bridge.build_model."
            )
        info = TensorInfo(tuple(piece.global_shape), dtype_of(parameter))
        box = box_at(piece.global_offset, (1,) * piece.prepend_axis_num + tuple(piece.local_shape))
        if chosen(piece.replica_id if isinstance(piece.replica_id, tuple) else (piece.replica_id,)):
            yield Shard(piece.key, info, box, name, start)


def finish_parameter_gather(models: Sequence[Any]) -> None:
    """Wait for the weights of the last step.

    With `overlap_param_gather`, a step's new weights arrive only during the next forward pass.
    """
    for model in models:
        wrapper = _data_parallel_wrapper(model)
        if wrapper is not None and wrapper.ddp_config.overlap_param_gather:
            with torch.no_grad():
                wrapper.start_param_sync(force_sync=True)


def _data_parallel_wrapper(model: Any) -> Any:
    """The DDP wrapper whose gather may be pending.

    None if no gather can be pending. For a bare model, the hook that awaits the gather leads to the wrapper.
    """
    while isinstance(getattr(model, "module", None), torch.nn.Module):
        if isinstance(model, DistributedDataParallel):
            return model
        model = model.module
    for hook in model._forward_pre_hooks.values():
        if getattr(hook, "__module__", None) == DistributedDataParallel.__module__:
            wrapper = inspect.getclosurevars(hook).nonlocals.get("self") if inspect.isfunction(hook) else None
            if not isinstance(wrapper, DistributedDataParallel):
                raise BridgeError("This model's newest weights may still be on their way. Pass it in its DDP wrapper.")
            return wrapper
    return None

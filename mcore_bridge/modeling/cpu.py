"""Lets the real megatron-core run without a GPU, by redirecting its CUDA calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from mcore_bridge.modeling.packages import delta_net_modules, l2norm, megatron_module, repair_missing_packages

_CPU = torch.device("cpu")
_active = False


@contextmanager
def cpu_support() -> Iterator[None]:
    """Within the block, the CUDA calls that megatron-core makes unconditionally go to the CPU.

    They are restored on exit. Where a GPU is available nothing is redirected, so the same training
    code runs on a laptop and on a cluster. Blocks may nest.
    """
    global _active
    repair_missing_packages()  # For a model that the caller builds.
    if _active or torch.cuda.is_available():
        yield
        return
    with ExitStack() as stack:
        for stand_ins in (_cuda_stand_ins, _gloo_stand_ins, _random_stand_ins, _backward_stand_ins, _kernel_stand_ins):
            for owner, name, replacement in stand_ins():
                stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        megatron_module("tensor_parallel.random").initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
        # Megatron's fusions are torch.compile, which would need a C++ compiler and minutes.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_CudaMeansCpu())
        _active = True
        try:
            yield
        finally:
            _active = False


def _names_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _names_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")  # The optimizers accept only these names.
        if func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("cuda.", ""), *args[2:])
        if func is torch.device and args and _names_cuda(args[0]):
            return _CPU
        if func is torch.Tensor.to and len(args) > 1 and _names_cuda(args[1]):
            args = (args[0], _CPU, *args[2:])
        return func(*args, **kwargs)


class _Synchronous:
    """A stream or an event. On a CPU all work is done when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any) -> "_Synchronous":
        return self

    wait_stream = wait_event = record_event = synchronize = _nothing


_Replacement = tuple[Any, str, Any]


def _cuda_stand_ins() -> list[_Replacement]:
    def current_device() -> int | torch.device:
        # An index, for torch.device("cuda", index), which the mode maps. Another thread is outside the mode.
        return 0 if torch._C._len_torch_function_stack() else _CPU

    stream = _Synchronous()
    return [
        (torch.cuda, "current_device", current_device),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "Stream", _Synchronous),
        (torch.cuda, "current_stream", lambda device=None: stream),
        (torch.cuda, "default_stream", lambda device=None: stream),
        (torch.cuda, "stream", nullcontext),
        (torch.cuda.nvtx, "range", nullcontext),
    ]


def _gloo_stand_ins() -> list[_Replacement]:
    all_to_all: Callable[..., Any] = dist.all_to_all_single
    all_gather: Callable[..., Any] = dist.all_gather

    def all_to_all_with_lists(
        output: Any,
        input: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Megatron turns the sizes into lists only when they are CUDA tensors."""
        sizes = (s.tolist() if isinstance(s, torch.Tensor) else s for s in (output_split_sizes, input_split_sizes))
        return all_to_all(output, input, *sizes, *args, **kwargs)

    def all_gather_unequal(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        """Expert tensor parallelism gathers unequal numbers of tokens, which gloo refuses."""
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return all_gather(tensor_list, tensor, group=group, async_op=async_op)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for member, part in enumerate(tensor_list):
            dist.broadcast(part, group=group, group_src=member)
        return None

    return [(dist, "all_to_all_single", all_to_all_with_lists), (dist, "all_gather", all_gather_unequal)]


def _random_stand_ins() -> list[_Replacement]:
    """A tracker of the block's own. The CPU's generator draws all numbers, and Megatron saves that one's state too."""
    random = megatron_module("tensor_parallel.random")
    return [
        (random, "_CUDA_RNG_STATE_TRACKER", None),
        (random, "_CUDA_RNG_STATE_TRACKER_INITIALIZED", False),
        (random, "_get_cuda_rng_state", lambda *args, **kwargs: None),
        (random, "_set_cuda_rng_state", lambda *args, **kwargs: None),
    ]


def _backward_stand_ins() -> list[_Replacement]:
    run: Callable[..., Any] = torch.autograd._engine_run_backward

    def run_in_the_mode(*args: Any, **kwargs: Any) -> Any:
        """torch leaves the mode for a backward pass, but recomputation runs a forward pass within that."""
        with _CudaMeansCpu():
            return run(*args, **kwargs)

    return [(torch.autograd, "_engine_run_backward", run_in_the_mode)]


def _kernel_stand_ins() -> list[_Replacement]:
    """The CUDA kernels that Megatron calls whenever their package is installed, whichever layer spec a model has."""
    delta_net = (("HAVE_FLA", True), ("l2norm", l2norm))
    return [
        (megatron_module("transformer.moe.moe_utils"), "te_general_gemm", None),
        *((module, *change) for module in delta_net_modules() for change in delta_net),
    ]

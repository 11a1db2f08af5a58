"""One GPU for each rank, whose memory is the host's. NCCL is gloo.

Unlike under `cpu_support`, `torch.cuda.is_available()` is true, so code takes the branches that it takes on a GPU.
This cannot show a tensor on the wrong device, or anything that a CUDA kernel or NCCL does.
"""

import contextlib
import functools
import os
import sys
import types

import torch
import torch._dynamo  # It must see the real torch.cuda.
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# Only these are told of the GPU. torch, transformers and triton would go and look for it.
BELIEVERS = ("transformer_engine", "megatron", "mcore_bridge", "swift", "tests", "scripts")
CARD = types.SimpleNamespace(
    major=8, minor=0, multi_processor_count=108, total_memory=80 << 30, name="pretended", uuid="pretended-0"
)


def _caller():
    """The module that called the caller. One that runs as `python -m` has its name in its spec."""
    scope = sys._getframe(2).f_globals
    return getattr(scope.get("__spec__"), "name", None) or scope.get("__name__", "")


def _is_gpu(device):
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class HostIsGpu(TorchFunctionMode):
    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return (func.__self__ is torch.Tensor.is_cuda and _caller().startswith("transformer_engine")) or func(*args)
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        if func is torch.device and args and _is_gpu(args[0]):
            return CPU
        if name == "to" and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], CPU, *args[2:])
        if name == "_parse_to" and args and _is_gpu(args[0]):
            args = (CPU, *args[1:])
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")
        if func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("cuda.", ""), *args[2:])
        return func(*args, **kwargs)


class Finished:
    """A stream or an event."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    def _itself(self, *_, **__):
        return self

    wait_stream = wait_event = record_event = synchronize = record = wait = query = __enter__ = _itself

    def __exit__(self, *_):
        pass


def _count():
    """PRETEND_GPUS, or else one for each rank on this machine. An empty CUDA_VISIBLE_DEVICES hides none."""
    return int(os.environ.get("PRETEND_GPUS") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _set_device(device):
    if type(device) is int and device >= _count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    CARD.uuid = f"pretended-{device}"


def _patch_cuda():
    cuda, stream = torch.cuda, Finished()

    def nothing(*_, **__):
        return None

    vars(cuda).update(
        is_available=lambda: _caller().startswith(BELIEVERS),
        device_count=lambda: _count() * _caller().startswith(BELIEVERS),
        current_device=lambda: 0,
        set_device=_set_device,
        get_device_properties=lambda *_, **__: CARD,
        get_device_capability=lambda *_, **__: (CARD.major, CARD.minor),
        get_device_name=lambda *_, **__: CARD.name,
        mem_get_info=lambda *_, **__: (CARD.total_memory, CARD.total_memory),
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda *_, **__: stream,
        default_stream=lambda *_, **__: stream,
        stream=contextlib.nullcontext,
        Stream=Finished,
        Event=Finished,
        device=type("device", (Finished,), {}),
        default_generators=(torch.default_generator,),
        manual_seed=torch.default_generator.manual_seed,
        _lazy_call=lambda work, **_: work(),
        **dict.fromkeys(("synchronize", "empty_cache", "_lazy_init", "set_stream"), nothing),
    )
    for owner in (cuda, cuda.random):
        owner.get_rng_state = lambda *_, **__: torch.get_rng_state()
        owner.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    cuda.nvtx.range_push = cuda.nvtx.range_pop = nothing


def _on_gloo(function, backend_position):
    @functools.wraps(function)
    def call(*args, **options):
        options = {name: value for name, value in options.items() if name not in ("backend", "device_id", "pg_options")}
        if len(args) > backend_position:
            return function(*args[:backend_position], "gloo", *args[backend_position + 1 :], **options)
        return function(*args, backend="gloo", **options)

    return call


def _patch_groups():
    """Megatron makes dozens of groups of the same ranks, and each gloo group has threads that poll. They are one."""
    make, destroy, groups = _on_gloo(dist.new_group, 2), dist.destroy_process_group, {}
    start, describe, asked = _on_gloo(dist.init_process_group, 0), dist.get_backend_config, [None]

    def new_group(ranks=None, *args, **options):
        key = tuple(range(dist.get_world_size()) if ranks is None else ranks)
        if key not in groups:
            groups[key] = make(ranks, *args, **options)
        return groups[key]

    def destroy_process_group(group=None):
        if group is None or group is dist.group.WORLD:
            groups.clear()
            destroy()

    def init_process_group(backend=None, *args, **options):
        asked[:] = [backend]
        return start(backend, *args, **options)

    def get_backend_config(group=None):
        """Only this project is told of NCCL, which torch also chooses when no backend is named."""
        told = asked[0] in (None, "nccl") and _caller().startswith(("mcore_bridge", "tests"))
        return "cuda:nccl" if told else describe(group)

    dist.init_process_group, dist.new_group = init_process_group, new_group
    dist.destroy_process_group, dist.get_backend_config = destroy_process_group, get_backend_config


def _patch_collectives():
    """What NCCL takes and gloo does not."""
    barrier, all_to_all, all_gather = dist.barrier, dist.all_to_all_single, dist.all_gather

    def all_to_all_single(output, input, output_split_sizes=None, input_split_sizes=None, *args, **options):
        sizes = (s.tolist() if hasattr(s, "tolist") else s for s in (output_split_sizes, input_split_sizes))
        return all_to_all(output, input, *sizes, *args, **options)

    def all_gather_any_sizes(parts, tensor, group=None, async_op=False):
        if async_op or all(part.shape == tensor.shape for part in parts):
            return all_gather(parts, tensor, group=group, async_op=async_op)
        parts[dist.get_rank(group)].copy_(tensor)
        for member, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=member)
        return None

    dist.barrier = lambda *args, device_ids=None, **options: barrier(*args, **options)
    dist.all_to_all_single, dist.all_gather = all_to_all_single, all_gather_any_sizes


def _patch_meshes():
    from torch.distributed.device_mesh import DeviceMesh

    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = staticmethod(lambda group, device_type, **options: from_group(group, "cpu", **options))


def _keep_the_mode_in_backward():
    run = torch.autograd._engine_run_backward

    def backward(*args, **options):
        with HostIsGpu():
            return run(*args, **options)

    torch.autograd._engine_run_backward = backward


def install():
    torch.compiler.set_stance("force_eager")
    # megatron-core 0.16's saver would spawn a process that imports everything again. Without CUDA, fork is safe.
    context = torch.multiprocessing.get_context
    torch.multiprocessing.get_context = lambda method=None: context("fork")
    _patch_cuda()
    _patch_groups()
    _patch_collectives()
    _patch_meshes()
    _keep_the_mode_in_backward()
    HostIsGpu().__enter__()

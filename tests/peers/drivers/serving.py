"""Runs a driver's functions on request, in the peer's own environment. `tests/peers/peer.py` is the other end.

A peer's imports cost far more than a conversion, so they happen once. Each call runs in forks of that process, one for
each rank, because the peers leave process groups and environment variables behind.
"""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

SECONDS_FOR_A_CALL = 240
OWN_CODE = ("mimo", "bailing_moe", "bailing_moe_v2", "sarvam_moe", "sarvam_mla", "internlm3")


def without_fla():
    """The delta net refuses to be built without flash-linear-attention, whose kernels no conversion runs."""
    from megatron.core.ssm import gated_delta_net as package

    for module in (package, *(getattr(package, name) for name in ("common", "gdn") if hasattr(package, name))):
        module.HAVE_FLA, module.chunk_gated_delta_rule = True, NotImplemented
        module.l2norm = lambda x, dim=-1, eps=1e-6: x * torch.rsqrt(x.square().sum(dim, keepdim=True) + eps)
    if kda := getattr(package, "kda", None):
        kda.HAVE_FLA, kda.HAVE_FLA_KDA, kda.chunk_kda = True, True, NotImplemented


def with_published_code():
    """These models bring a config class of their own, which only holds what config.json says."""
    from transformers import AutoConfig, PreTrainedConfig

    for name in OWN_CODE:
        fields = {"model_type": name, "max_position_embeddings": 4096}  # The base class asks for that before it is set.
        AutoConfig.register(name, type("OwnConfig", (PreTrainedConfig,), fields), exist_ok=True)


class OffTheGpu(TorchFunctionMode):
    """Moving a tensor to the host copies it. The peers rely on that when they save one weight under two names."""

    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        leaves = func is torch.Tensor.cpu or (
            func is torch.Tensor.to and "cpu" in (*args[1:], *(kwargs or {}).values())
        )
        return result.clone() if leaves and result is args[0] and not result.requires_grad else result


def _as_rank(function, arguments, rank, ranks, folder):
    signal.alarm(SECONDS_FOR_A_CALL)
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    try:
        if ranks > 1:
            dist.init_process_group(store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
        function(**arguments)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(*functions):
    """Each line of stdin is a call. A line on the descriptor in argv answers whether all ranks ended well."""
    by_name = {function.__name__: function for function in functions}
    with open(int(sys.argv[1]), "w", buffering=1) as answers:
        for line in sys.stdin:
            name, arguments, ranks, folder = json.loads(line)
            children = []
            for rank in range(ranks):
                if (child := os.fork()) == 0:
                    os._exit(_as_rank(by_name[name], arguments, rank, ranks, Path(folder)))
                children.append(child)
            statuses = [os.waitpid(child, 0)[1] for child in children]
            print(json.dumps(not any(statuses)), file=answers)

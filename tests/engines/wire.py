"""Importing this lets vLLM's NCCL weight transfer run on a CPU. Only the wire is replaced, by vLLM's own TCP store."""

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's stand-ins for CUDA's streams and events
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common


class Wire:
    device = torch.device("cpu")

    def __init__(self, address, port, rank, size, device):
        self.rank, self._group = rank, StatelessProcessGroup.create(address, port, rank, size)

    def broadcast(self, tensor, src, stream=None):
        tensor.copy_(self._group.broadcast(tensor.clone(), src))

    def destroy(self):
        pass


class Extension:
    """For `--worker-extension-cls`, which makes the server's workers import this file."""


nccl_common.stateless_init_process_group = Wire
torch.accelerator.current_device_index = lambda: 0

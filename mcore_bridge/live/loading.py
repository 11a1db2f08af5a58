"""Fills a rank's parameters from a store. Each rank reads only its own slices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError
from mcore_bridge.live.numbers import require_loadable
from mcore_bridge.live.shards import Name, Shard, dtype_of
from mcore_bridge.mapping.boxes import Box, BoxIndex, positions, whole
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.rounding import can_overflow
from mcore_bridge.mapping.store import Store, TensorInfo, part_of
from mcore_bridge.transfer.read_ahead import run_reads

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fill(shards: Sequence[Shard], tensors: Mapping[Name, torch.Tensor], source: Store, plan: Correspondence) -> None:
    """Read this rank's shards into its parameters.

    `source` is `plan`'s view with the shards' keys. A parameter on the CPU is read into directly.
    """
    jobs: list[tuple[Shard, torch.Tensor, Box]] = []
    for shard in shards:
        target = shard.of(tensors[shard.parameter])
        jobs += ((shard, target, block) for block in source.tensors[shard.key].blocks(shard.box))

    def work(job: tuple[Shard, torch.Tensor, Box]) -> None:
        shard, target, block = job
        stored, wanted = source.tensors[shard.key].dtype, dtype_of(target)
        dtype = getattr(torch, stored.name)
        part = target[positions(block, shard.box)]
        direct = part.device.type == "cpu" and part.dtype == dtype
        staged = part if direct else torch.empty(part.shape, dtype=dtype, device="cpu")
        source.read_into(shard.key, block, bits_of(staged))
        if can_overflow(stored, wanted):
            require_loadable(staged, block, shard, wanted, plan)
        if not direct:
            part.copy_(staged)

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The threads do not share the caller's stream.
    try:
        run_reads(jobs, lambda job: [(source, job[0].key, job[2])], work, None)
    except BridgeError as error:
        raise BridgeError(f"{error} The model is now partly filled, so load it again before you use it.") from error


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's own memory, as a store carries it."""
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy().view(f"u{tensor.itemsize}")


def tensor_of(store: Store, name: str) -> torch.Tensor:
    info = store.tensors[name]
    tensor = torch.empty(info.shape, dtype=getattr(torch, info.dtype.name), device="cpu")
    store.read_into(name, whole(info.shape), bits_of(tensor))
    return tensor


class TensorStore(Store):
    """Tensors in memory."""

    def __init__(self, values: Mapping[str, torch.Tensor]) -> None:
        self._bits = {name: bits_of(tensor.detach().cpu()) for name, tensor in values.items()}
        self.tensors = {name: TensorInfo(tuple(tensor.shape), dtype_of(tensor)) for name, tensor in values.items()}

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        out[...] = part_of(self._bits[name], box, whole(self.tensors[name].shape))


class PartStore(Store):
    """Tensors of which only this rank's parts can be read. The rest of what is asked for is left as it is."""

    def __init__(self, parts: Sequence[Shard], values: Mapping[Name, torch.Tensor]) -> None:
        self.tensors, self._values = {part.key: part.info for part in parts}, values
        entries = defaultdict(list)
        for part in parts:
            entries[part.key].append((part.box, part))
        self._index = {key: BoxIndex(own) for key, own in entries.items()}

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        for shared, part in self._index[name].overlaps(box):
            held = part.of(self._values[part.parameter])[positions(shared, part.box)]
            part_of(out, shared, box)[...] = bits_of(held.cpu())


def new_head(arch: Architecture, dtype: DType) -> Store:
    """An untrained head, initialised as in transformers, and alike on every rank whatever their seeds."""
    assert arch.head is not None
    weight = torch.randn(arch.head.labels, arch.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")
    values = {"score.weight": 0.02 * weight} | ({"score.bias": weight[:, 0] * 0} if arch.head.per_token else {})
    return TensorStore({name: tensor.to(getattr(torch, dtype.name)) for name, tensor in values.items()})

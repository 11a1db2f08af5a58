"""Which of a rank's tensors are which parts of an iteration. Saving reads them, and loading fills them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.live.shards import Name, Shard, dtype_of
from mcore_bridge.lora.live_plan import MARK
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.modeling.groups import current_parallel
from mcore_bridge.resuming.places import Places, within
from mcore_bridge.resuming.record import ADAPTER


class Contents:
    def __init__(self, live: LiveModel, layout: Layout | None = None) -> None:
        self.places, self._lora = Places(live.model, layout), live.lora
        self.tensors: dict[Name, torch.Tensor] = dict(live.tensors)
        self.parts: list[Shard] = []

    def weight_key(self, key: str) -> str:
        """An adapter's weights are also there in peft's format, which is the one that a conversion reads."""
        return ADAPTER + key if self._lora else key

    def by_parameter(self, shards: Iterable[Shard]) -> dict[Name, list[Shard]]:
        """The shards that an iteration has, under its keys: with an adapter, only those that are trained."""
        found = defaultdict(list)
        for shard in shards:
            if self._lora is None or MARK in shard.key or shard.key in self._lora.trained_whole:
                found[shard.parameter].append(self.places.on_disk(shard))
        return found

    def add_span(self, tensor: torch.Tensor, span: range, shards: Iterable[Shard]) -> None:
        """A tensor with a value for each element in a span of a flattened parameter, whose `shards` those are."""
        holder = self._hold(tensor)
        for shard in shards:
            self.parts += within(replace(shard, info=TensorInfo(shard.info.shape, dtype_of(tensor))), span, holder)

    def add_whole(self, key: str, tensor: torch.Tensor) -> None:
        info = TensorInfo(tuple(tensor.shape), dtype_of(tensor))
        self.parts.append(Shard(key, info, whole(info.shape), self._hold(tensor), 0))

    def _hold(self, tensor: torch.Tensor) -> Name:
        name = -1, str(len(self.tensors))
        self.tensors[name] = tensor
        return name


def current_sizes() -> dict[str, Any]:
    return {"ranks": dist.get_world_size(), **vars(current_parallel())}

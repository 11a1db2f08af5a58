"""Holds a live model's casts to the rules of a file conversion.

torch does the rounding, on the tensors' own device. Their extremes show whether that is safe, and where it may not be,
the code that converts files judges the values and words the error.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mcore_bridge.live.live_layout import LiveLayout
from mcore_bridge.live.shards import Name, Shard
from mcore_bridge.mapping import rounding
from mcore_bridge.mapping.boxes import Box, intersect, positions, volume
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.dtypes import DTYPES, DType
from mcore_bridge.mapping.links import Link
from mcore_bridge.transforms import fp8
from mcore_bridge.transforms.finite import Findings


def magnitude(tensor: torch.Tensor) -> torch.Tensor:
    """The largest, or NaN if there is one. It takes no copy of the tensor."""
    low, high = (tensor.float() if tensor.itemsize == 1 else tensor).aminmax()
    return torch.maximum(-low, high).float()


def require_loadable(values: torch.Tensor, box: Box, shard: Shard, dtype: DType, plan: Correspondence) -> None:
    """Refuse values that would overflow in the parameter.

    `values` are that box of the shard's tensor, and are about to be rounded to `dtype`.
    """
    if not magnitude(values).item() <= rounding.largest(dtype):
        links = [link for link in plan.links if link.near.name == shard.key]
        for name, part in _named_parts(values, box, links):
            _require_fit(part, dtype, name)


def require_exportable(
    layout: LiveLayout,
    tensors: Mapping[Name, torch.Tensor],
    adapters: Mapping[Name, Any],
    dtype: DType | None,
    quantised: Collection[str],
) -> None:
    """Refuse values that would overflow in the export.

    Judges this rank's shards. `adapters` has the factors of each parameter that is exported merged.
    """
    watched: dict[Name, list[Shard]] = defaultdict(list)
    for shard in layout.local:
        own = shard.info.dtype
        if own.is_float and (quantised or shard.parameter in adapters or rounding.can_overflow(own, dtype or own)):
            watched[shard.parameter].append(shard)
    bounds = [
        magnitude(tensors[name]) + (adapters[name].largest_change(name[1]) if name in adapters else 0)
        for name in watched
    ]
    # One transfer, since each would wait for the device.
    found = torch.stack([bound.to(bounds[0].device) for bound in bounds]).tolist() if bounds else []
    for (name, shards), bound in zip(watched.items(), found, strict=True):
        if not bound <= rounding.largest(dtype or shards[0].info.dtype):
            values = adapters[name].merged(name[1], tensors[name], torch.float32) if name in adapters else tensors[name]
            _judge(layout, shards, values, dtype, quantised)


def _judge(
    layout: LiveLayout, shards: Sequence[Shard], values: torch.Tensor, dtype: DType | None, quantised: Collection[str]
) -> None:
    plan, keys = layout.correspondence, {shard.key for shard in shards}
    exported = rounding.cast_tensors(layout.exported, dtype, plan.never_rounded)
    links = [link for link in plan.links if link.near.name in keys]
    for shard in shards:
        own = [link for link in links if link.near.name == shard.key]
        for name, part in _named_parts(shard.of(values), shard.box, own):
            _require_fit(part - plan.offsets[name] if name in plan.offsets else part, exported[name].dtype, name)
            if name in quantised:
                fp8.require_finite(part, name)


def find_not_finite(layout: LiveLayout, tensors: Mapping[Name, torch.Tensor], findings: Findings) -> None:
    """Add those of this rank's shards, by their Hugging Face names."""
    names = list(dict.fromkeys(s.parameter for s in layout.local if s.info.dtype.is_float and volume(s.box)))
    bounds = [magnitude(tensors[name].detach()) for name in names]
    found = torch.stack([bound.to(bounds[0].device) for bound in bounds]).isfinite().tolist() if bounds else []
    suspects, links = {name for name, is_finite in zip(names, found, strict=True) if not is_finite}, defaultdict(list)
    for link in layout.correspondence.links if suspects else ():
        links[link.near.name].append(link)
    for shard in (shard for shard in layout.local if shard.parameter in suspects):
        for name, part in _named_parts(shard.of(tensors[shard.parameter]), shard.box, links[shard.key]):
            findings.look_at(name, part.view(f"u{part.itemsize}"), DTYPES[part.dtype.name])


def _named_parts(values: torch.Tensor, box: Box, links: Sequence[Link]) -> Iterator[tuple[str, np.ndarray]]:
    """The parts of a shard, by their Hugging Face names. Padding is in none."""
    for link in links:
        if shared := intersect(link.near.box, box):
            part = values[positions(shared, box)].cpu()
            yield link.far.name, (part if part.dtype == torch.float64 else part.float()).numpy()


def _require_fit(values: np.ndarray, dtype: DType, name: str) -> None:
    rounding.round_into(values, dtype, np.empty(values.shape, dtype.carrier), name)

"""Where the parts of a live model's parameters, and of tensors shaped like them, lie in an iteration."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mcore_bridge.live.shards import Name, Shard
from mcore_bridge.mapping.boxes import Box, flat_range, intersect, shape_of, volume, whole
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.registry import Model


class Places:
    """The keys and shapes of a conversion's output, whichever layer spec and padding the live model has."""

    def __init__(self, model: Model, layout: Layout | None = None) -> None:
        self.placement = Placement(model.rules, layout or Layout(stacked=model.arch.uniform_layers))
        live = [Placement(model.rules, Layout(stacked=False, local=local)) for local in (True, False)]
        pairs = list(zip(model.rules, self.placement.places, strict=True))
        self._on_disk = {spelling.place(rule).name: place for spelling in live for rule, place in pairs}

    def on_disk(self, shard: Shard) -> Shard:
        """Its box may reach past the tensor's end, into the vocabulary's padding. An adapter's keys stay."""
        if (place := self._on_disk.get(shard.key)) is None:
            return shard
        layer = place.box[: len(place.box) - len(shard.box)]
        return replace(shard, key=place.name, info=TensorInfo(place.shape, shard.info.dtype), box=(*layer, *shard.box))


def without_padding(shards: Iterable[Shard]) -> list[Shard]:
    return [replace(shard, box=box) for shard in shards if (box := intersect(shard.box, whole(shard.info.shape)))]


def within(shard: Shard, span: range, holder: Name) -> Iterator[Shard]:
    """The parts of a shard in a span of its flattened parameter, as parts of the tensor that holds that span."""
    first, stop = max(span.start, shard.start), min(span.stop, shard.start + volume(shard.box))
    for part in flat_range(shape_of(shard.box), first - shard.start, stop - shard.start):
        box: Box = tuple(outer[inner.start : inner.stop] for outer, inner in zip(shard.box, part, strict=True))
        yield replace(shard, box=box, parameter=holder, start=first - span.start)
        first += volume(box)

"""Fills a rank's parameters from whole Hugging Face tensors in memory, as they arrive."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from mcore_bridge.checkpoints.huggingface import HEAD
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.live.loading import TensorStore, tensor_of
from mcore_bridge.live.numbers import require_loadable
from mcore_bridge.live.shards import Shard, dtype_of
from mcore_bridge.mapping.boxes import Box, BoxIndex, positions, shape_of, volume, whole
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rounding import can_overflow
from mcore_bridge.transforms.new_tokens import GrownStore

_PARTLY = "The model is now partly filled, so load it again before you use it."


class Receiver:
    """Takes the names of the files and those of transformers' modules. `fused_experts` decides where both have one."""

    def __init__(self, live: LiveModel, fused_experts: bool, grown_from: int | None = None) -> None:
        self._grown_from = grown_from  # An embedding or a head of that many rows gets the new ones.
        self._live, self._plan = live, live.layout_for(fused_experts).correspondence
        self._spellings: dict[str, tuple[Correspondence, list[Link]]] = {}
        for plan in (live.layout_for(not fused_experts).correspondence, self._plan):
            links = defaultdict(list)
            for link in plan.links:
                links[link.far.name].append(link)
            self._spellings |= {name: (plan, own) for name, own in links.items()}
        if live.model.arch.tied_embeddings:
            embedding = next(link for link in self._plan.links if link.near.name.endswith(EMBEDDING_KEY))
            self._spellings.setdefault(HEAD, (self._plan, [embedding]))
        shards = defaultdict(list)
        for shard in live.layout.local:
            shards[shard.key].append((shard.box, shard))
        self._shards = {key: BoxIndex(own) for key, own in shards.items()}
        self._filled: dict[tuple[str, Box], str] = {}  # with the name that each came under

    def take_all(self, pairs: Iterable[Any], skip: Sequence[str]) -> None:
        """Reads to the end even after an error, since the other ranks may need this one to."""
        failure = None
        for pair in pairs:
            try:
                if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                    raise BridgeError("The source must be a path, a mapping, or a stream of (name, tensor).")
                if failure is None and not any(fnmatchcase(pair[0], pattern) for pattern in skip):
                    self.take(*pair)
            except BridgeError as error:
                failure = failure or error
        if failure:
            raise BridgeError(f"{failure} {_PARTLY}" if self._filled else str(failure)) from failure
        self._require_all()
        for window in self._plan.blanks:
            for shared, shard in self._local(window):
                self._part(shard, shared).zero_()

    def take(self, name: str, values: Any) -> None:
        if name not in self._spellings:
            raise BridgeError(
                f"This model has no place for {name}. Check that the tensors are of the same config. An adapter's "
                "need peft_format=True, and skip= leaves out what is no part of the model."
            )
        plan, links = self._spellings[name]
        tensor = _plain(name, values, self._live.layout.tensors[links[0].near.name].dtype.is_float)
        shape, is_table = links[0].far.shape, links[0].near.name.endswith((EMBEDDING_KEY, HEAD_KEY))
        if is_table and tensor.shape == (self._grown_from, *shape[1:]) and shape[0] == self._live.model.arch.vocab_size:
            tensor = tensor_of(GrownStore(TensorStore({name: tensor}), [name], shape[0]), name)
        if tensor.shape != shape:
            advice = " For the experts of transformers' own modules, pass fused_experts=True." * (len(shape) == 3)
            raise BridgeError(f"{name} has shape {list(tensor.shape)}, but this model calls for {list(shape)}.{advice}")
        if offset := plan.offsets.get(name):
            tensor = tensor.float() + offset
        for link in links:
            earlier = self._filled.get((link.near.name, link.near.box))
            for shared, shard in self._local(link.near):
                target, part = self._part(shard, shared), _near_part(tensor, link, shared)
                if can_overflow(dtype_of(part), dtype_of(target)):
                    require_loadable(part, shared, shard, dtype_of(target), plan)
                if earlier is None:
                    target.copy_(part)
                elif not torch.allclose(target, part.to(target), rtol=0, atol=0, equal_nan=True):
                    raise BridgeError(
                        f"{name} differs from {earlier}, but this model has one parameter for both. Leave one out "
                        "with skip=, or build the model from a config that does not tie them."
                    )
            self._filled.setdefault((link.near.name, link.near.box), name)

    def _local(self, window: Window) -> Iterable[tuple[Box, Shard]]:
        return self._shards[window.name].overlaps(window.box) if window.name in self._shards else ()

    def _part(self, shard: Shard, box: Box) -> torch.Tensor:
        return shard.of(self._live.tensors[shard.parameter])[positions(box, shard.box)]

    def _require_all(self) -> None:
        """Counts elements, since the two spellings may cut a parameter differently."""
        lacking: Counter[str] = Counter()
        for key, box in {(link.near.name, link.near.box) for link in self._plan.links}:
            lacking[key] += volume(box)
        for key, box in self._filled:
            lacking[key] -= volume(box)
        links = [link for link in self._plan.links if lacking[link.near.name]]
        if absent := [link.far.name for link in links if (link.near.name, link.near.box) not in self._filled]:
            advice = _PARTLY if self._filled else "Every rank must get all tensors, so export them without rank0_only."
            raise BridgeError(f"The tensors lack {some_of(dict.fromkeys(absent))}. {advice}")
        if links:
            raise BridgeError(f"The tensors hold {links[0].far.name} in two spellings. Pass one. {_PARTLY}")


def _plain(name: str, values: Any, is_float: bool) -> torch.Tensor:
    if type(values) not in (torch.Tensor, torch.nn.Parameter) or values.is_meta:
        kind = "on the meta device" if getattr(values, "is_meta", False) else f"a {type(values).__name__}"
        raise BridgeError(f"{name} is {kind}. Pass whole, plain torch tensors.")
    if not is_float and values.is_floating_point():
        raise BridgeError(f"{name} is {values.dtype}, but it holds whole numbers. Pass it without a cast.")
    if is_float and (not values.is_floating_point() or values.itemsize < 2):
        raise BridgeError(f"{name} is {values.dtype}, and means nothing without its scales. Pass it unquantised.")
    return values.detach()


def _near_part(tensor: torch.Tensor, link: Link, part: Box) -> torch.Tensor:
    """A view of the values of a part of the near window, with that tensor's axes."""
    far = tensor[positions(link.far_box(part), whole(link.far.shape))].permute(*link.far.axes, *link.far.fixed_axes)
    order = (*link.near.axes, *link.near.fixed_axes)
    near = far.reshape([shape_of(part)[axis] for axis in order])
    return near.permute([order.index(axis) for axis in range(len(order))])

"""Experts that XTuner keeps in shards, as the separate tensors that a Hugging Face checkpoint has."""

import re
from collections.abc import Mapping

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.correspondence import MappedStore
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

SHARD_SETTINGS = ("moe_implementation", "expert_in_one_shard")  # what XTuner adds to a config

_SHARD = re.compile(r"(?P<experts>.*\.(?P<block>block_sparse_moe|mlp)\.experts\.)(?P<shard>\d+)\.(?P<kind>w1w3|w2)")
_GATE_UP_DOWN = {"block_sparse_moe": ("w1", "w3", "w2"), "mlp": ("gate_proj", "up_proj", "down_proj")}


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def shard_links(shapes: Mapping[str, Shape], origin: object) -> list[Link]:
    """From each expert's tensors (near) to XTuner's shards (far): `w1w3` is gate rows, then up rows."""
    links: list[Link] = []
    per_shard = None
    for name, shape in shapes.items():
        if not (match := _SHARD.fullmatch(name)):
            continue
        gate, up, down = _GATE_UP_DOWN[match["block"]]
        projections = (gate, up) if match["kind"] == "w1w3" else (down,)
        if len(shape) != 3 or shape[1] % len(projections) or shape[0] != (per_shard := per_shard or shape[0]):
            raise BridgeError(
                f"{origin}: {name} has shape {list(shape)}, which is not that of an XTuner shard: each has the "
                "same number of experts, as [experts, 2 x intermediate, hidden] and [experts, hidden, intermediate]."
            )
        rows = shape[1] // len(projections)
        for index in range(shape[0]):
            expert = f"{match['experts']}{int(match['shard']) * shape[0] + index}"
            for position, projection in enumerate(projections):
                far = Window.of(name, shape).at(index).rows(position * rows, rows)
                links.append(Link(Window.of(f"{expert}.{projection}.weight", far.size), far))
    return links


def split_shards(store: Store, origin: object) -> Store:
    links = shard_links({name: info.shape for name, info in store.tensors.items()}, origin)
    stacks = {link.far.name: link.far.name for link in links}
    experts = MappedStore(RenamedStore(store, stacks), links, str(origin))
    rest = RenamedStore(store, {name: name for name in store.tensors if name not in stacks})
    if twice := sorted(rest.tensors.keys() & experts.tensors.keys()):
        raise BridgeError(f"{origin} holds {twice[0]} both alone and in a stack of experts. Save only one of the two.")
    return JoinedStore(rest, experts)

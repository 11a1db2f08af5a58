"""Experts that training code keeps stacked, as the separate tensors that a Hugging Face checkpoint has."""

import re
from collections.abc import Mapping, Sequence

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.plan import MappedStore
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.registry import Model

SHARD_SETTINGS = ("moe_implementation", "expert_in_one_shard")  # what XTuner adds to a config

_SHARD = re.compile(r"(?P<experts>.*\.(?P<block>block_sparse_moe|mlp)\.experts\.)(?P<shard>\d+)\.(?P<kind>w1w3|w2)")
_GATE_UP_DOWN = {"block_sparse_moe": ("w1", "w3", "w2"), "mlp": ("gate_proj", "up_proj", "down_proj")}
# The modules of transformers 5, which renames and splits these only when it saves, and the rule that each matches.
_LIVE = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(.*)")
_LIVE_KEYS = {
    "experts.gate_up_proj": "linear_fc1.weight",
    "experts.down_proj": "linear_fc2.weight",
    "gate.weight": "mlp.router.weight",
    "router.weight": "mlp.router.weight",
}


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
    return _through(store, shard_links({name: info.shape for name, info in store.tensors.items()}, origin), origin)


def split_live_experts(store: Store, model: Model, origin: object) -> Store:
    """transformers 5 holds an expert just as Megatron does, so the family's rules lead back to its files' names."""
    saved_names = {link.far.name for rule in model.rules for link in rule.links}
    live = {
        (int(match[1]), _LIVE_KEYS[match[2]]): name
        for name in store.tensors
        if name not in saved_names and (match := _LIVE.fullmatch(name)) and match[2] in _LIVE_KEYS
    }
    if not live or model.arch.moe is None:
        return store
    links: list[Link] = []
    for rule in model.rules:
        if rule.layer is None or (name := live.get((rule.layer, rule.key))) is None:
            continue
        stack = Window.of(name, rule.shape if rule.expert is None else (model.arch.moe.experts, *rule.shape))
        parameter = Link(Window.of("", rule.shape), stack if rule.expert is None else stack.at(rule.expert))
        links += (Link(link.far, parameter.far._replace(box=parameter.far_box(link.near.box))) for link in rule.links)
    return _through(store, links, origin)


def _through(store: Store, links: Sequence[Link], origin: object) -> Store:
    if not links:
        return store
    stacks = {link.far.name: link.far.name for link in links}
    experts = MappedStore(RenamedStore(store, stacks), links, str(origin))
    rest = RenamedStore(store, {name: name for name in store.tensors if name not in stacks})
    if twice := sorted(rest.tensors.keys() & experts.tensors.keys()):
        raise BridgeError(f"{origin} holds {twice[0]} both alone and in a stack of experts. Drop one with --skip.")
    return JoinedStore(rest, experts)

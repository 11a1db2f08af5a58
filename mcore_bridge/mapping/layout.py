"""Where Megatron keeps each parameter: the names and stacking of its sharded state dict."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Shape, intersect, span_at, whole
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule, copies_in, never_rounded
from mcore_bridge.mapping.store import TensorInfo

EMBEDDING_KEY, HEAD_KEY = "embedding.word_embeddings.weight", "output_layer.weight"
HEAD_BIAS_KEY = "output_layer.bias"
VISUAL = "visual."  # transformers' own modules
MEGATRON_TOWER = "vision_model."  # Megatron-Bridge's
# Its other towers are transformers' modules, whose own names take the place of `VISUAL`.
_PROJECTORS = ("multi_modal_projector.", "mm_projector.", "embed_vision.", "embed_audio.")
TOWERS_AT_THE_TOP = ("vision_tower.", "audio_tower.", *_PROJECTORS)
FOREIGN = (VISUAL, *TOWERS_AT_THE_TOP)
# Gemma 3's projector there is of Megatron's modules: a linear layer and a norm.
_MEGATRON_PROJECTOR = ("multi_modal_projector.proj.weight", "multi_modal_projector.mm_soft_embed_norm.weight")


@dataclass(frozen=True)
class Layout:
    stacked: bool = True  # one tensor for all layers, rather than `decoder.layers.N.`
    local: bool = False  # the local layer spec's names, rather than Transformer Engine's
    singleton: bool = False  # `singleton_local_shards`: experts numbered too, gate and up apart
    stacked_tower: bool = True  # as `stacked`, for a vision tower of Megatron's modules

    @classmethod
    def detect(cls, rules: Sequence[Rule], names: Iterable[str]) -> "Layout":
        """The layout that these names are in. Only names count, never shapes."""
        names = set(names)
        numbered = {name.startswith(MEGATRON_TOWER) for name in names if re.search(r"decoder\.layers\.\d", name)}
        stacked, stacked_tower = False not in numbered, True not in numbered
        singleton = any(name.endswith(".weight_w") for name in names)
        engine = Placement(rules, cls(stacked, False, singleton, stacked_tower))
        local = any(engine.place(rule).name not in names for rule in rules if rule.local_key)
        return cls(stacked, local, singleton, stacked_tower)


class Placement:
    """A model's rules in one layout."""

    def __init__(self, rules: Sequence[Rule], layout: Layout) -> None:
        self.rules, self.layout = rules, layout
        self._layers: dict[tuple[str, str], int] = {}
        for prefix, stack, layer in {(rule.key_prefix, rule.stack, rule.layer or 0) for rule in rules}:
            self._layers[prefix, stack] = max(self._layers.get((prefix, stack), 0), layer + 1)
        self._experts = 1 + max((rule.expert or 0 for rule in rules), default=0)

    def place(self, rule: Rule) -> Window:
        """The parameter's place in a tensor on disk, whose leading axes count layers and experts."""
        name, index, counts = rule.key_prefix, [], []
        if rule.layer is not None:
            stacked = self.layout.stacked_tower if name == MEGATRON_TOWER else self.layout.stacked
            name += rule.stack if stacked else f"{rule.stack}{rule.layer}."
            if stacked:
                index.append(rule.stacked_with.index(rule.layer) if rule.stacked_with else rule.layer)
                counts.append(len(rule.stacked_with) or self._layers[rule.key_prefix, rule.stack])
        name += rule.inside
        if rule.expert is not None:
            name += f"{rule.experts}{rule.expert}." if self.layout.singleton else rule.experts
            if not self.layout.singleton:
                index.append(rule.expert)
                counts.append(self._experts)
        name += (self.layout.local and rule.local_key) or rule.key
        box = (*(span_at(at, 1) for at in index), *whole(rule.shape))
        return Window(_shared(name), _shared((*counts, *rule.shape)), box, _shared(tuple(range(len(index), len(box)))))

    @cached_property
    def places(self) -> list[Window]:
        places = [self.place(rule) for rule in self.rules]
        if self.layout.stacked:
            self._require_uniform_layers()
        return places

    def _require_uniform_layers(self) -> None:
        shapes: dict[int, set[tuple[str, Shape]]] = defaultdict(set)
        for rule in self.rules:
            if rule.layer is not None and not (rule.expert or rule.stacked_with) and rule.key_prefix != MEGATRON_TOWER:
                shapes[rule.layer].add((rule.key, rule.shape))
        for layer, parameters in shapes.items():
            if parameters != next(iter(shapes.values())):
                raise BridgeError(
                    f"Layer {layer} has other parameters than the first layer, so Megatron cannot stack this "
                    "model's layers. Write it with --layer_keys numbered, or check the config."
                )

    def correspondence(self, stored: Mapping[str, TensorInfo] | None = None) -> Correspondence:
        """Links from the Megatron tensors (near) to the Hugging Face ones (far).

        `stored`, the tensors of an existing checkpoint, tells how far its vocabulary is padded.
        """
        links: list[Link] = []
        padding: list[Window] = []
        zeros: list[Window] = []
        spare: list[Window] = []
        for rule, place in zip(self.rules, self.places, strict=True):
            info = stored.get(place.name) if stored and rule.vocabulary else None
            if info and info.shape[:1] > rule.shape[:1]:
                place = place._replace(shape=(info.shape[0], *rule.shape[1:]))
                padding.append(Window.of(place.name, place.shape).rows(rule.shape[0], info.shape[0] - rule.shape[0]))
            if rule.gated and self.layout.singleton:
                half = rule.shape[0] // 2
                for suffix, start in (("_w", 0), ("_v", half)):
                    tensor = Window.of(place.name + suffix, (half, *rule.shape[1:]))
                    links += _links_of_rows(rule, tensor, start)
                    zeros += [] if rule.links else [tensor]
            else:
                links += (_relocate(link, place) for link in rule.links)
                spare += (_relocate(Link(part, part), place).near for part in rule.spare)
                zeros += [] if rule.links or rule.spare else [place]
        copies = copies_in(self.rules)
        for link in [link for link in links if link.far.name in copies.values()] if copies else ():
            links += (Link(link.near, link.far._replace(name=c)) for c, name in copies.items() if name == link.far.name)
        offsets = {link.far.name: rule.offset for rule in self.rules if rule.offset for link in rule.links}
        return Correspondence(links, padding, zeros, copies, offsets, never_rounded(self.rules), spare)


@lru_cache(maxsize=256)
def _shared(value: Any) -> Any:
    """One object for equal values, which layers and experts repeat by the thousand."""
    return value


def _relocate(link: Link, place: Window) -> Link:
    leading = len(place.box) - len(place.axes)
    box = (*place.box[:leading], *link.near.box)
    return Link(Window(place.name, place.shape, box, _shared(tuple(leading + a for a in link.near.axes))), link.far)


def _links_of_rows(rule: Rule, tensor: Window, start: int) -> Iterable[Link]:
    """The rule's links for `tensor`, which holds the parameter's rows from `start` on."""
    rows = Window.of("", rule.shape).rows(start, tensor.shape[0])
    for link in rule.links:
        if shared := intersect(link.near.box, rows.box):
            near = tensor._replace(box=Link(rows, tensor).far_box(shared), axes=link.near.axes)
            yield Link(near, link.far._replace(box=link.far_box(shared)))


def extra_state_keys(placement: Placement) -> list[str]:
    """The `_extra_state` objects that a model asks for. Megatron's loader fails on an absent one.

    Which of Transformer Engine's norms and attention modules ask depends on its version, and spare
    objects are ignored, so that layout gets them all.
    """
    keys: list[str] = []
    for place in placement.places:
        if place.name.startswith(FOREIGN) and not place.name.startswith(_MEGATRON_PROJECTOR):
            continue
        module, _, parameter = without_part(place.name).rpartition(".")
        kind = module.rpartition(".")[2]
        modules = [module] if kind.startswith("linear_") or kind.endswith("_proj") else []
        modules += [module] if place.name == _MEGATRON_PROJECTOR[0] else []
        modules = [] if kind == "mapping_proj" else modules  # A hyper-connection's is torch's own linear layer.
        if not placement.layout.local:
            modules += [module] if "norm" in kind or kind.startswith("per_layer_") else []
            modules += [module.removesuffix(kind) + "core_attention"] if kind == "linear_proj" else []
            if kind == "index_qk_proj":  # Megatron-Bridge's sparse attention holds a dense one.
                modules.append(module.replace("indexer.index_qk_proj", "core_attention.dense_core_attention"))
        if parameter == "weight":
            keys += (extra_state_key(name, place) for name in modules)
    return list(dict.fromkeys(keys))


def without_part(key: str) -> str:
    """A parameter's key. Megatron stores some in parts, and then adds each part's name to it."""
    stem = key.rpartition(".")[0]
    return stem if stem.endswith((".weight", ".bias")) else key


def extra_state_key(module: str, place: Window) -> str:
    """The key of a module's `_extra_state`. A stacked module has one object for each layer and expert."""
    leading = len(place.box) - len(place.axes)
    index = ".".join(str(axis.start) for axis in place.box[:leading]) or "0"
    counts = ".".join(map(str, place.shape[:leading])) or "1"
    return f"{module}._extra_state/shard_{index}_{counts}"

"""A store seen through links, proven complete from shapes alone before a value is read."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.boxes import Box, describe, find_tiling_fault, recent_indexes
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.links import Link, Window, matching_box, matching_view
from mcore_bridge.mapping.offsets import OffsetStore
from mcore_bridge.mapping.store import Read, RenamedStore, Store, TensorInfo, main_dtype, part_of, same_bits
from mcore_bridge.mapping.tuning import MERGE_FIRST, added_by_tuning, holds_scales

_NUMBER = re.compile(r"\.\d+\.")
_CHECK_BOTH = "Check that the config belongs to these weights and that the checkpoint is complete."
_NO_HEAD = (
    "It is a backbone without a head, as AutoModel saves one, or else incomplete, and a conversion invents no head. "
    "If only its hidden states are needed, set tie_word_embeddings to true in the config."
)

Route = tuple[Window, Window]  # a target, and where it is read from


@dataclass(frozen=True)
class Correspondence:
    """An account of every element on both sides. The near side is Megatron's."""

    links: Sequence[Link]
    padding: Sequence[Window] = ()  # near rows past the vocabulary
    zeros: Sequence[Window] = ()  # near parameters that the far model lacks
    copies: Mapping[str, str] = field(default_factory=dict)  # far tensors, with links, that repeat another
    offsets: Mapping[str, float] = field(default_factory=dict)  # by far tensor, what the near side adds to it
    never_rounded: frozenset[str] = frozenset()  # far tensors
    spare: Sequence[Window] = ()  # near parts that no layer reads

    @property
    def blanks(self) -> list[Window]:
        return [*self.padding, *self.zeros, *self.spare]

    def less_absent_zeros(self, names: Container[str]) -> "Correspondence":
        """The links without the zero biases that are not stored.

        Megatron's zero biases need not be there: a model with a layer spec of its own may not have them.
        """
        return replace(self, zeros=[window for window in self.zeros if window.name in names])

    def near_view(self, far: Store, origin: str) -> Store:
        """Megatron's tensors, read from the Hugging Face ones."""
        if self.copies:
            far = self._without_copies(far, origin)
        if offsets := {name: offset for name, offset in self.offsets.items() if name in far.tensors}:
            far = OffsetStore(far, offsets, dict.fromkeys(offsets, FLOAT32))
        return MappedStore(far, self._originals(), origin, filled=self.blanks)

    def far_view(self, near: Store, origin: str, dtypes: Mapping[str, DType] | None = None) -> Store:
        """The Hugging Face tensors, read from Megatron's. `dtypes` are theirs before `near_view` widened them."""
        routes = [(link.far, link.near) for link in self._originals()]
        far: Store = MappedStore(near, routes, origin, ignored=self.blanks)
        if self.offsets:
            far = OffsetStore(far, {name: -offset for name, offset in self.offsets.items()}, dtypes or {})
        return RenamedStore(far, {**{name: name for name in far.tensors}, **self.copies}) if self.copies else far

    def _originals(self) -> list[Link]:
        return [link for link in self.links if link.far.name not in self.copies]

    def _without_copies(self, far: Store, origin: str) -> Store:
        for copy, original in self.copies.items():
            if copy in far.tensors and original in far.tensors and not same_bits(far, copy, original):
                raise BridgeError(
                    f"{origin}: {copy} differs from {original}, but Megatron has one parameter for both. "
                    f"With --skip {copy}, {original} serves for both, and what the other learned is lost."
                )
        return RenamedStore(far, {name: name for name in far.tensors if name not in self.copies})


class MappedStore(Store):
    """Tensors whose windows are read from windows of a `source`. Each route is a target and its source.

    It can only be made if each source element is used once or `ignored`, and each element here
    comes from one place or is `filled` with zero. `origin` names the source in errors.
    """

    def __init__(
        self,
        source: Store,
        routes: Sequence[Route],
        origin: str,
        *,
        filled: Sequence[Window] = (),
        ignored: Sequence[Window] = (),
    ) -> None:
        used = _by_tensor([*(read for _, read in routes), *ignored])
        made = _by_tensor([*(target for target, _ in routes), *filled])
        _require_tensors(source.tensors, used, origin)
        _require_tiling(used)
        _require_tiling(made)
        self._source = source
        self._entries: dict[str, list[tuple[Box, Route | None]]] = defaultdict(list)
        for route in routes:
            target, read = route
            if target.size != read.size:
                raise BridgeError(f"The family's rules link unequal parts of {target.name} and {read.name}.")
            self._entries[target.name].append((target.box, route))
        for window in filled:
            self._entries[window.name].append((window.box, None))
        self._index = recent_indexes(self._entries.__getitem__)
        self.tensors = self._describe_tensors(made, origin)

    def _describe_tensors(self, made: Mapping[str, list[Window]], origin: str) -> dict[str, TensorInfo]:
        stored = self._source.tensors
        default = main_dtype(stored)
        tensors = {}
        for name, windows in made.items():
            routes = (route for _, route in self._entries[name] if route)
            dtypes = {stored[read.name].dtype: read.name for _, read in routes}
            if len(dtypes) > 1:
                parts = " and ".join(f"{part} ({dtype})" for dtype, part in dtypes.items())
                raise BridgeError(
                    f"{origin}: {parts} become one tensor, {name}, which can have only one dtype. "
                    "Choose it with --torch_dtype; float32 loses nothing."
                )
            tensors[name] = TensorInfo(windows[0].shape, next(iter(dtypes), default))
        return tensors

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        routes = ((shared, *route) for shared, route in self._index(name).overlaps(box) if route)
        return ((self._source, read.name, matching_box(shared, target, read)) for shared, target, read in routes)

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        for shared, route in self._index(name).overlaps(box):
            part = part_of(out, shared, box)
            if route is None:
                part[...] = 0
            else:
                target, read = route
                self._source.read_into(read.name, matching_box(shared, target, read), matching_view(part, target, read))


def _by_tensor(windows: Iterable[Window]) -> dict[str, list[Window]]:
    grouped: dict[str, list[Window]] = defaultdict(list)
    for window in windows:
        grouped[window.name].append(window)
    return grouped


def _require_tensors(stored: Mapping[str, TensorInfo], wanted: Mapping[str, list[Window]], origin: str) -> None:
    missing = [name for name in wanted if name not in stored]
    extra = [name for name in stored if name not in wanted]
    if missing:
        instead = f" It holds {some_of(extra)}, which that model has no place for." if extra else ""
        raise BridgeError(
            f"{origin} lacks tensors that the model's config calls for: {some_of(missing)}.{instead} "
            + (_NO_HEAD if len(missing) == 1 and missing[0].endswith("head.weight") and not extra else _CHECK_BOTH)
        )
    for name, windows in wanted.items():
        if stored[name].shape != windows[0].shape:
            resized = "embed" in name and stored[name].shape[1:] == windows[0].shape[1:]
            raise BridgeError(
                f"{origin}: {name} has shape {list(stored[name].shape)}, but the model's config calls for "
                f"{list(windows[0].shape)}. Check that the config belongs to these weights."
                + (" If the run resized the vocabulary, pass its --tokenizer, or --vocab_size." if resized else "")
            )
    if tuned := added_by_tuning(extra):
        raise BridgeError(f"{origin} holds {some_of(tuned)}, which cannot be merged from this format. {MERGE_FIRST}")
    if extra:
        raise BridgeError(
            f"{origin} holds tensors that the model's config has no place for: {some_of(extra)}. "
            + _advice_on(extra, wanted)
        )


def _advice_on(extra: Sequence[str], wanted: Iterable[str]) -> str:
    """What to do about tensors that no rule takes.

    Only a module of its own, beside the model's, may be something that the model does without.
    """
    if holds_scales(extra):
        return "They are a quantiser's scales, without which the weights are wrong. Convert the unquantised release."
    modules = {_NUMBER.sub(".", name).rpartition(".")[0] for name in wanted}
    layers = tuple({name[: number.start() + 1] for name in wanted if (number := _NUMBER.search(name))})
    if any(name.startswith(layers) or name.rpartition(".")[0] in modules for name in extra):
        return (
            "They lie within the model's own modules, so it was trained with them, and --skip would give another "
            "model. Check that the config belongs to these weights."
        )
    return (
        "Check that the config belongs to these weights. If they are no part of this model, as a value head is "
        "not, --skip PATTERN leaves them in the source alone."
    )


def _require_tiling(tensors: Mapping[str, list[Window]]) -> None:
    for name, windows in tensors.items():
        if fault := find_tiling_fault([window.box for window in windows], windows[0].shape):
            box, count = fault
            raise BridgeError(f"The family's rules use {name}{describe(box)} {count} times instead of once.")

"""Adapters merged into a store, a block at a time: computed in float32, and rounded once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from mcore_bridge.lora.adapter import Adapter, Factor, values
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.boxes import Box, BoxIndex, positions, split, whole
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import copies_in
from mcore_bridge.mapping.store import (
    JoinedStore,
    Read,
    RenamedStore,
    ResizedStore,
    Store,
    TensorInfo,
    part_of,
    same_bits,
)
from mcore_bridge.transforms.floats import encode

_STEP_ELEMENTS = 1 << 18


def merge(base: Store, adapters: Sequence[Adapter], sites: Sites, dtype: DType | None) -> tuple[Store, bool]:
    """The merged weights, and whether a tied head had to be untied. `dtype` is for the changed tensors."""
    if any(adapter.resizes for adapter in adapters):  # An adapter replaces the new rows.
        base = ResizedStore(base, sites.token_tables, sites.model.arch.vocab_size)
    steps = [_Step(adapter, sites) for adapter in adapters]
    changed = {name for step in steps for name in step.changed}
    if not sites.model.arch.tied_embeddings or not changed & {sites.embedding, sites.head}:
        return _with_copies(_MergedStore(base, steps, changed, dtype), sites, changed), False
    twice = JoinedStore(base, RenamedStore(base, {sites.head: sites.embedding}))
    changed |= {sites.embedding, sites.head}
    merged = _with_copies(_MergedStore(twice, steps, changed, dtype), sites, changed)
    if same_bits(merged, sites.head, sites.embedding):
        return RenamedStore(merged, {name: name for name in base.tensors}), False
    return merged, True


def _with_copies(merged: Store, sites: Sites, changed: set[str]) -> Store:
    """The changes, also for the tensors that repeat a changed one.

    MTP layers store the embedding and the head again, and those copies must change too.
    """
    originals = copies_in(sites.rules)
    stale = {copy: name for copy, name in originals.items() if name in changed}
    return RenamedStore(merged, {name: stale.get(name, name) for name in merged.tensors}) if stale else merged


class _Step:
    """One adapter, by the names of the tensors that it changes."""

    def __init__(self, adapter: Adapter, sites: Sites) -> None:
        saved = adapter.saved_base
        tied = [name for name in (sites.embedding, sites.head) if name in saved.tensors]
        if sites.model.arch.tied_embeddings and tied:  # peft loads either into the one tied weight.
            saved = JoinedStore(saved, RenamedStore(saved, dict.fromkeys((sites.embedding, sites.head), tied[-1])))
        self.replaced = JoinedStore(saved, adapter.replaced)
        entries: dict[str, list[tuple[Box, tuple[Link, Factor]]]] = defaultdict(list)
        for site, factor in adapter.factors.items():
            entries[site.name].append((site.box, (Link(site, Window.of("", site.size)), factor)))
        self.factors = {name: BoxIndex(found) for name, found in entries.items()}
        self.token_rows = adapter.token_rows
        self.changed = {*self.factors, *self.replaced.tensors, *self.token_rows}


class _MergedStore(Store):
    def __init__(self, base: Store, steps: Sequence[_Step], changed: set[str], dtype: DType | None) -> None:
        self._base, self._steps, self._changed = base, steps, changed
        new = {name: info for step in steps for name, info in step.replaced.tensors.items() if name not in base.tensors}
        self.tensors = {
            name: TensorInfo(info.shape, dtype) if dtype and name in changed else info
            for name, info in {**base.tensors, **new}.items()
        }
        self._pair: Callable[[Factor], tuple[np.ndarray, np.ndarray]] = lru_cache(16)(lambda f: (f.a(), f.b()))
        self._gain = lru_cache(16)(self._dora_gain)

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        holders = (self._base, *(step.replaced for step in self._steps))
        return [(store, name, box) for store in holders if name in store.tensors][-1:]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        if name not in self._changed:
            self._base.read_into(name, box, out)
            return
        for part in split(box, _STEP_ELEMENTS):
            encode(self._after(len(self._steps), name, part), self.tensors[name].dtype, part_of(out, part, box), name)

    def _before(self, count: int, name: str, box: Box) -> np.ndarray:
        """What the factors of the `count`-th adapter are added to."""
        step = self._steps[count - 1]
        result = (
            values(step.replaced, name, box) if name in step.replaced.tensors else self._after(count - 1, name, box)
        )
        if trained := step.token_rows.get(name):
            for row, token in ((row, token) for row, token in enumerate(trained.indices) if token in box[0]):
                result[box[0].index(token)] = trained.values()[row, box[1]]
        return result

    def _after(self, count: int, name: str, box: Box) -> np.ndarray:
        """The values after the first `count` adapters."""
        if count == 0:
            return values(self._base, name, box)
        result, index = self._before(count, name, box), self._steps[count - 1].factors.get(name)
        for shared, (link, factor) in index.overlaps(box) if index else ():
            matrix = link.far_view(part_of(result, shared, box))
            rows, columns = self._add_factor(matrix, link, shared, factor)
            if factor.magnitude:
                matrix *= np.broadcast_to(self._gain(count, link, factor), link.far.shape)[rows, columns]
        return result

    def _add_factor(self, matrix: np.ndarray, link: Link, part: Box, factor: Factor) -> tuple[slice, ...]:
        (a, b), index = self._pair(factor), positions(link.far_box(part), whole(link.far.shape))
        change = b[index[0]] @ a[:, index[1]]
        change *= np.float32(factor.scale)
        matrix += change
        return index

    def _dora_gain(self, count: int, link: Link, factor: Factor) -> np.ndarray:
        """The trained magnitudes over the norms of the changed matrix, which takes a pass over all of it."""
        assert factor.magnitude is not None
        magnitude = factor.magnitude()
        across = 1 if magnitude.shape[1] == 1 else 0
        squares = np.zeros(magnitude.shape)
        for part in split(link.near.box, _STEP_ELEMENTS):
            matrix = link.far_view(self._before(count, link.near.name, part))
            index = list(self._add_factor(matrix, link, part, factor))
            index[across] = slice(None)
            squares[tuple(index)] += np.square(matrix, dtype=np.float64).sum(across, keepdims=True)
        return (magnitude / np.sqrt(squares)).astype(np.float32)

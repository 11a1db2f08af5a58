"""An adapter, in terms of the Hugging Face model that it changes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, whole
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import JoinedStore, Store, TensorInfo, part_of
from mcore_bridge.transforms.floats import decode, encode

Matrix = Callable[[], np.ndarray]  # float32, read when it is needed


@dataclass(frozen=True, eq=False)
class Factor:
    """The change `scale * b @ a` to one [out, in] matrix. For an embedding, out is the vocabulary."""

    a: Matrix
    b: Matrix
    rank: int
    scale: float
    dtype: DType
    name: str  # of a stored tensor, for messages
    magnitude: Matrix | None = None  # DoRA's norms: [out, 1], or [1, in] for an embedding


@dataclass(frozen=True)
class Adapter:
    origin: str
    factors: Mapping[Window, Factor]  # by the site that each changes
    replaced: Store = field(default_factory=JoinedStore)  # trained whole, as by `modules_to_save`
    saved_base: Store = field(default_factory=JoinedStore)  # the embeddings that peft saves beside their factors
    dropout: float = 0.0
    files: Sequence[Path] = ()

    def require_plain(self) -> None:
        for factor in self.factors.values():
            if factor.magnitude:
                raise BridgeError(
                    f"{self.origin} is a DoRA adapter (use_dora), which can be merged but not kept as an adapter. "
                    "Pass --merge_lora true."
                )


def values(store: Store, name: str, box: Box | None = None) -> np.ndarray:
    return decode(store.read(name, box), store.tensors[name].dtype)


def common_dtype(factors: Iterable[Factor]) -> DType:
    dtypes = {factor.dtype for factor in factors}
    return dtypes.pop() if len(dtypes) == 1 else FLOAT32


def combine(adapters: Sequence[Adapter]) -> Adapter:
    """One adapter, of the sum of the ranks, that does what these do in order."""
    factors: dict[Window, Factor] = {}
    for adapter in adapters:
        adapter.require_plain()
        factors = {site: factor for site, factor in factors.items() if site.name not in adapter.replaced.tensors}
        for site, factor in adapter.factors.items():
            factors[site] = _sum(factors[site], factor) if site in factors else factor
    return Adapter(
        " + ".join(adapter.origin for adapter in adapters),
        factors,
        JoinedStore(*(adapter.replaced for adapter in adapters)),
        JoinedStore(*(adapter.saved_base for adapter in adapters)),
        adapters[-1].dropout,
    )


def _sum(first: Factor, second: Factor) -> Factor:
    return Factor(
        lambda: np.concatenate([first.a(), second.a()]),
        lambda: np.concatenate([first.b() * np.float32(first.scale), second.b() * np.float32(second.scale)], axis=1),
        first.rank + second.rank,
        1.0,
        FLOAT32,
        second.name,
    )


class ComputedStore(Store):
    """Small tensors, each made whole by a function when a part of it is read."""

    def __init__(self, makers: Mapping[str, tuple[TensorInfo, Matrix]]) -> None:
        self.tensors = {name: info for name, (info, _) in makers.items()}
        self._made = lru_cache(maxsize=8)(lambda name: makers[name][1]())

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        info = self.tensors[name]
        encode(part_of(self._made(name), box, whole(info.shape)), info.dtype, out, name)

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
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo, part_of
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
class TokenRows:
    """Single rows of an embedding or a head, trained in the place of the base's."""

    indices: Sequence[int]
    values: Matrix


@dataclass(frozen=True)
class Adapter:
    origin: str
    factors: Mapping[Window, Factor]  # by the site that each changes
    replaced: Store = field(default_factory=JoinedStore)  # trained whole, as by `modules_to_save`
    saved_base: Store = field(default_factory=JoinedStore)  # base tensors as the run had them, before the factors
    dropout: float = 0.0
    files: Sequence[Path] = ()
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)  # by the tensor's name
    resizes: bool = False  # whether its vocabulary has another size than its base model's
    warnings: Sequence[str] = ()  # about how its trainer ran it

    def doubts(self) -> list[str]:
        """The warnings, and one if the adapter looks untrained. A trained one costs the reading of one factor."""
        if not self.factors or any(factor.b().any() for factor in self.factors.values()):
            return [*self.warnings]
        return [f"Every lora_B in {self.origin} is zero, as before training, so its factors change nothing."]

    @property
    def is_plain(self) -> bool:
        """Whether it can be written as an adapter, and not only merged."""
        return not (self.token_rows or any(factor.magnitude for factor in self.factors.values()))

    def require_plain(self) -> None:
        if self.token_rows:
            raise BridgeError(
                f"{self.origin} trains single tokens (trainable_token_indices), which can be merged but not kept as "
                "an adapter. Pass --merge_lora true."
            )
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
    replaced = JoinedStore()
    for adapter in adapters:
        adapter.require_plain()
        anew = {*adapter.replaced.tensors, *adapter.saved_base.tensors}
        factors = {site: factor for site, factor in factors.items() if site.name not in anew}
        kept = RenamedStore(replaced, {name: name for name in replaced.tensors if name not in anew})
        replaced = JoinedStore(kept, adapter.replaced)
        for site, factor in adapter.factors.items():
            factors[site] = _sum(factors[site], factor) if site in factors else factor
    return Adapter(
        " + ".join(adapter.origin for adapter in adapters),
        factors,
        replaced,
        JoinedStore(*(adapter.saved_base for adapter in adapters)),
        adapters[-1].dropout,
        resizes=any(adapter.resizes for adapter in adapters),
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

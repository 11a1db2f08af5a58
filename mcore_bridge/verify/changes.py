"""Measures how far each tensor has moved between two checkpoints."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mcore_bridge.mapping.boxes import Box, volume
from mcore_bridge.mapping.dtypes import BFLOAT16, DType
from mcore_bridge.mapping.rounding import numpy_type
from mcore_bridge.mapping.store import Store
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transforms.finite import Findings
from mcore_bridge.transforms.floats import STEP_ELEMENTS, decode, decode_pairs
from mcore_bridge.verify.tensors import side_by_side

# Sums of squares outside this range may have lost values in float32.
_SAFE = (1e-28, 1e36)


@dataclass
class Sums:
    """Over the values of one or more tensors. The norms and the largest change leave out NaN and Inf."""

    values: int = 0
    changed: int = 0
    squares: float = 0.0  # of the first checkpoint's values
    squared_changes: float = 0.0
    largest: float = 0.0

    @classmethod
    def of(cls, parts: Iterable["Sums"]) -> "Sums":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "Sums") -> None:
        self.values += other.values
        self.changed += other.changed
        self.squares += other.squares
        self.squared_changes += other.squared_changes
        self.largest = max(self.largest, other.largest)

    @property
    def relative_norm(self) -> float:
        """Infinite for a tensor that was all zeros, and has moved."""
        if not self.squares:
            return math.inf if self.squared_changes else 0.0
        return math.sqrt(self.squared_changes / self.squares)

    def figures(self) -> dict[str, float]:
        return {
            "relative_norm": self.relative_norm,
            "largest_change": self.largest,
            "share_changed": self.changed / max(self.values, 1),
            "values": self.values,
        }


@dataclass
class Changes:
    tensors: dict[str, Sums]  # the one that has moved most comes first
    not_compared: dict[str, str] = field(default_factory=dict)  # with the reason
    partly_compared: dict[str, str] = field(default_factory=dict)
    not_finite: tuple[Findings, Findings] = field(default_factory=lambda: (Findings(), Findings()))

    @property
    def total(self) -> Sums:
        return Sums.of(self.tensors.values())


def measure_changes(first: Store, second: Store, progress: Progress, threads: int | None = None) -> Changes:
    """Values count, not bits, so the two may have other dtypes. A table that has grown is compared in its old rows."""
    changes, boxes, lock = Changes({}), {}, threading.Lock()
    for name in dict.fromkeys([*first.tensors, *second.tensors]):
        ours, theirs = first.tensors.get(name), second.tensors.get(name)
        if ours is None or theirs is None:
            changes.not_compared[name] = f"only in the {'second' if ours is None else 'first'}"
        elif (
            len(ours.shape) != len(theirs.shape)
            or ours.shape[1:] != theirs.shape[1:]
            or (
                ours.shape != theirs.shape
                and not name.endswith(("embed_tokens.weight", "lm_head.weight", "wte.weight"))
            )
        ):
            changes.not_compared[name] = f"{ours} against {theirs}"
        elif not all(_has_plain_values(info.dtype) for info in (ours, theirs)):
            changes.not_compared[name] = f"{ours} against {theirs}, whose values cannot be subtracted"
        else:
            boxes[name] = tuple(map(range, map(min, ours.shape, theirs.shape)))
            changes.tensors[name] = Sums()
            if ours.shape != theirs.shape:
                changes.partly_compared[name] = f"{ours.shape[0]:,} rows against {theirs.shape[0]:,}"

    def measure(name: str, box: Box, ours: np.ndarray, theirs: np.ndarray) -> None:
        sums, dtypes = Sums(), (first.tensors[name].dtype, second.tensors[name].dtype)
        with np.errstate(all="ignore"):
            for start in range(0, volume(box), STEP_ELEMENTS):
                pair = ours[start : start + STEP_ELEMENTS], theirs[start : start + STEP_ELEMENTS]
                if (quick := _in_float32(pair, dtypes)) is None:
                    for findings, bits, dtype in zip(changes.not_finite, pair, dtypes, strict=True):
                        findings.look_at(name, bits, dtype)
                sums.add(quick or _in_float64(pair, dtypes))
        with lock:
            changes.tensors[name].add(sums)

    side_by_side(first, second, boxes, measure, changes.not_finite, progress, threads)
    spoilt = changes.not_finite[0].by_tensor().keys() ^ changes.not_finite[1].by_tensor().keys()
    order = {name: (name in spoilt, sums.relative_norm, sums.changed) for name, sums in changes.tensors.items()}
    changes.tensors = {name: changes.tensors[name] for name in sorted(order, key=order.__getitem__, reverse=True)}
    return changes


def _has_plain_values(dtype: DType) -> bool:
    return dtype.packed == 1 and dtype.name != "complex64"


Pair = tuple[np.ndarray, np.ndarray]


def _in_float32(pair: Pair, dtypes: tuple[DType, DType]) -> Sums | None:
    """None where float32 will not do: for integers, for extreme magnitudes, and for NaN and Inf."""
    if not all(dtype.is_float and dtype.itemsize <= 4 for dtype in dtypes):
        return None
    in_pairs = dtypes == (BFLOAT16, BFLOAT16) and len(pair[0]) % 2 == 0
    old, new = (
        decode_pairs(bits, slot).reshape(-1) if in_pairs else decode(bits, dtype)
        for bits, dtype, slot in zip(pair, dtypes, ("old", "new"), strict=True)
    )
    squares = float(np.dot(old, old))
    changed = int(np.count_nonzero(old != new))
    if not _SAFE[0] < squares < _SAFE[1]:
        return None
    if not changed:
        return Sums(len(old), 0, squares)
    change = np.subtract(new, old, out=new if in_pairs else None)
    squared = float(np.dot(change, change))
    if not _SAFE[0] < squared < _SAFE[1]:
        return None
    return Sums(len(old), changed, squares, squared, float(max(change.max(), -change.min())))


def _in_float64(pair: Pair, dtypes: tuple[DType, DType]) -> Sums:
    old, new = (
        decode(bits, dtype) if dtype.is_float and dtype.itemsize <= 4 else bits.view(numpy_type(dtype))
        for bits, dtype in zip(pair, dtypes, strict=True)
    )
    changed = int(np.count_nonzero((old != new) & ((old == old) | (new == new))))  # A NaN that stays one has not.
    finite = np.isfinite(old) & np.isfinite(new)
    old, new = old[finite].astype(np.float64), new[finite].astype(np.float64)
    change = np.abs(new - old)
    return Sums(len(finite), changed, float(old @ old), float(change @ change), float(change.max(initial=0)))

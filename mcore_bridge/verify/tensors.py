"""Compares two checkpoints bit for bit, whatever their formats."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mcore_bridge.mapping.boxes import Box, shape_of, split, volume, whole
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import BLOCK_BYTES, RenamedStore, Store
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.read_ahead import run_reads
from mcore_bridge.transforms.finite import Findings, Watched, not_finite_in
from mcore_bridge.transforms.floats import decode, scratch

_STEP_ELEMENTS = 1 << 18
_PAIR_BYTES = BLOCK_BYTES // 4  # of each side, so that both are still in the processor's cache


@dataclass(frozen=True)
class TensorsReport:
    passed: bool
    compared: int
    differences: dict[str, str]  # how each tensor differs, by its Hugging Face name
    not_finite: dict[str, dict[str, str]]  # of the "first" and the "second", the tensors that hold NaN or Inf


def side_by_side(
    first: Store,
    second: Store,
    boxes: Mapping[str, Box],
    visit: Callable[[str, Box, np.ndarray, np.ndarray], None],
    findings: Sequence[Findings],
    progress: Progress,
    threads: int | None,
) -> None:
    """Give `visit` the flat bits of each block of these boxes in both stores. It looks for NaN and Inf in them.

    All else of either store is looked at here.
    """
    stores = first, second

    def blocks(name: str) -> Iterator[Box]:
        return split(boxes[name], _PAIR_BYTES // max(store.tensors[name].dtype.itemsize for store in stores))

    def work(job: tuple[str, Box]) -> None:
        name, box = job
        pair = [scratch(f"side {n}", (volume(box),), s.tensors[name].dtype.carrier) for n, s in enumerate(stores)]
        for store, bits in zip(stores, pair, strict=True):
            store.read_into(name, box, bits.reshape(shape_of(box)))
        visit(name, box, *pair)
        progress.advance(pair[0].nbytes)

    progress.begin("Comparing", sum(volume(box) * first.tensors[name].dtype.itemsize for name, box in boxes.items()))
    jobs = ((name, box) for name in boxes for box in blocks(name))
    run_reads(jobs, lambda job: [(first, *job), (second, *job)], work, threads)
    for store, own in zip(stores, findings, strict=True):
        rest = {name: name for name, info in store.tensors.items() if boxes.get(name) != whole(info.shape)}
        look_through(RenamedStore(store, rest), own, Progress(), threads)


def look_through(store: Store, findings: Findings, progress: Progress, threads: int | None) -> None:
    """Read all of a store, for its NaN and Inf."""
    watched = Watched(store, findings)
    jobs = ((name, box) for name, info in store.tensors.items() for box in info.blocks())
    run_reads(jobs, lambda job: [(store, *job)], lambda job: progress.advance(watched.read(*job).nbytes), threads)


def compare_tensors(first: Store, second: Store, progress: Progress, threads: int | None = None) -> TensorsReport:
    names = list(dict.fromkeys([*first.tensors, *second.tensors]))
    differences = {}
    for name in names:
        ours, theirs = first.tensors.get(name), second.tensors.get(name)
        if ours is None or theirs is None:
            differences[name] = f"only in the {'second' if ours is None else 'first'}"
        elif ours != theirs:
            differences[name] = f"{ours} against {theirs}"
    unequal: dict[str, tuple[int, float]] = {}
    lock, findings = threading.Lock(), (Findings(), Findings())

    def compare(name: str, box: Box, ours: np.ndarray, theirs: np.ndarray) -> None:
        dtype, is_equal = first.tensors[name].dtype, _are_equal(ours, theirs)
        findings[0].add(name, kinds := not_finite_in(ours, dtype))
        findings[1].add(name, kinds if is_equal else not_finite_in(theirs, dtype))
        for start in () if is_equal else range(0, len(ours), _STEP_ELEMENTS):
            one, two = ours[start : start + _STEP_ELEMENTS], theirs[start : start + _STEP_ELEMENTS]
            if (changed := one != two).any():
                gap = _largest_gap(one[changed], two[changed], dtype)
                with lock:
                    count, largest = unequal.get(name, (0, 0.0))
                    unequal[name] = count + int(changed.sum()), float(np.maximum(largest, gap))

    boxes = {name: whole(first.tensors[name].shape) for name in names if name not in differences}
    side_by_side(first, second, boxes, compare, findings, progress, threads)
    for name, (count, largest) in unequal.items():
        info = first.tensors[name]
        how = "bytes differ" if info.dtype.packed > 1 else f"values differ, by up to {largest:.3g}"
        differences[name] = f"{count:,} of {info.nbytes // info.dtype.itemsize:,} {how}"
    found = {side: own.by_tensor() for side, own in zip(("first", "second"), findings, strict=True)}
    return TensorsReport(not differences, len(names), {n: differences[n] for n in names if n in differences}, found)


def _are_equal(ours: np.ndarray, theirs: np.ndarray) -> bool:
    wide = np.uint64 if ours.nbytes % 8 == 0 else ours.dtype
    return bool(np.array_equal(ours.view(wide), theirs.view(wide)))


def _largest_gap(ours: np.ndarray, theirs: np.ndarray, dtype: DType) -> float:
    if dtype.packed > 1:
        return 0.0
    one, two = (
        bits.view(np.complex64) if dtype.name == "complex64" else decode(bits, dtype) for bits in (ours, theirs)
    )
    with np.errstate(all="ignore"):
        return float(np.abs(one - two).max())

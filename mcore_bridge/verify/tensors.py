"""Compares two checkpoints bit for bit, whatever their formats."""

import threading
from dataclasses import dataclass

import numpy as np

from mcore_bridge.mapping.boxes import Box, shape_of, volume
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import BLOCK_BYTES, Store
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.read_ahead import run_reads
from mcore_bridge.transforms.floats import decode

_STEP_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class TensorsReport:
    passed: bool
    compared: int
    differences: dict[str, str]  # how each tensor differs, by its Hugging Face name


def compare_tensors(first: Store, second: Store, progress: Progress, threads: int | None = None) -> TensorsReport:
    names = list(dict.fromkeys([*first.tensors, *second.tensors]))
    differences = {}
    for name in names:
        ours, theirs = first.tensors.get(name), second.tensors.get(name)
        if ours is None or theirs is None:
            differences[name] = f"only in the {'second' if ours is None else 'first'}"
        elif ours != theirs:
            differences[name] = f"{ours} against {theirs}"
    comparable = [name for name in names if name not in differences]
    unequal: dict[str, tuple[int, float]] = {}
    lock, thread = threading.Lock(), threading.local()

    def compare(job: tuple[str, Box]) -> None:
        name, box = job
        dtype = first.tensors[name].dtype
        if not hasattr(thread, "buffers"):
            thread.buffers = np.empty((2, BLOCK_BYTES), np.uint8)
        blocks = thread.buffers.view(dtype.carrier)[:, : volume(box)]
        for store, block in zip((first, second), blocks, strict=True):
            store.read_into(name, box, block.reshape(shape_of(box)))
        for start in range(0, volume(box), _STEP_ELEMENTS):
            ours, theirs = blocks[:, start : start + _STEP_ELEMENTS]
            if (changed := ours != theirs).any():
                gap = _largest_gap(ours[changed], theirs[changed], dtype)
                with lock:
                    count, largest = unequal.get(name, (0, 0.0))
                    unequal[name] = count + int(changed.sum()), float(np.maximum(largest, gap))
        progress.advance(volume(box) * dtype.itemsize)

    progress.begin("Comparing", sum(first.tensors[name].nbytes for name in comparable))
    jobs = ((name, box) for name in comparable for box in first.tensors[name].blocks())
    run_reads(jobs, lambda job: [(first, *job), (second, *job)], compare, threads)
    for name, (count, largest) in unequal.items():
        info = first.tensors[name]
        how = "bytes differ" if info.dtype.packed > 1 else f"values differ, by up to {largest:.3g}"
        differences[name] = f"{count:,} of {info.nbytes // info.dtype.itemsize:,} {how}"
    return TensorsReport(not differences, len(names), {n: differences[n] for n in names if n in differences})


def _largest_gap(ours: np.ndarray, theirs: np.ndarray, dtype: DType) -> float:
    if dtype.packed > 1:
        return 0.0
    one, two = (
        bits.view(np.complex64) if dtype.name == "complex64" else decode(bits, dtype) for bits in (ours, theirs)
    )
    with np.errstate(all="ignore"):
        return float(np.abs(one - two).max())

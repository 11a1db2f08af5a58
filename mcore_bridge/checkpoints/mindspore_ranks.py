"""MindSpore's rank files as whole tensors under their own names, proven to fit their strategy."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.chunks import Chunk, ChunkStore
from mcore_bridge.formats.files import checked_shape, parsing
from mcore_bridge.formats.mindspore.layout import Layout
from mcore_bridge.formats.mindspore.strategy import Listed, Strategy
from mcore_bridge.formats.mindspore.weight_file import Saved, read_weight_file
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.rounding import numpy_type
from mcore_bridge.mapping.store import Store, TensorInfo

TEXT = "text, which is not a tensor"
# Why a tensor is left out, or None to keep it.
Filter = Callable[[str], str | None]

_COUNTERS = ("epoch_num", "step_num", "global_step")
_SAMPLE_BYTES = 1024
# Copies can drift apart by rounding. Unrelated values differ by more than their own size.
_MAX_DRIFT = 0.25
_OWN_STRATEGY = "Use the strategy files of the run that saved these weights."


@dataclass
class Merged:
    weights: Store
    unlisted: list[str]  # those among them that the strategy does not name
    redundant: bool | None  # whether every rank has all of its slices; None if no two ranks share one


def merge_ranks(files: Sequence[Path], strategy: Strategy, reason_to_skip: Filter, account: Account) -> Merged:
    """A slice comes from the first rank that has it, so it does not matter whether redundancy was removed."""
    size = _require_rank_count(files, strategy)
    merger = _Merger(strategy, account)
    skipped: dict[str, str] = {}
    unlisted: dict[str, dict[int, Saved]] = {}
    listed_anywhere = {name for stage in strategy.stages.values() for name in stage}
    counters: dict[str, tuple[Path, bytes]] = {}
    for number, stage in sorted(strategy.stages.items()):
        stage_files = files[number * size : (number + 1) * size]
        held: dict[str, dict[int, Saved]] = {}
        for rank, path in enumerate(stage_files):
            file = read_weight_file(path)
            _require_same_step(file.tensors, counters)
            skipped |= dict.fromkeys(file.texts, TEXT)
            for name, saved in file.tensors.items():
                if reason := reason_to_skip(name):
                    skipped[name] = reason
                elif name in listed_anywhere:
                    held.setdefault(name, {})[rank] = saved
                else:
                    unlisted.setdefault(name, {})[number * size + rank] = saved
        merger.add_stage(stage, held, stage_files, skipped)
    for name, copies in unlisted.items():
        merger.add_unlisted(name, copies)
    for name, reason in skipped.items():
        account.skipped.setdefault(reason, []).append(name)
    return merger.finish(list(unlisted), reason_to_skip)


def _require_rank_count(files: Sequence[Path], strategy: Strategy) -> int:
    size, stages = strategy.stage_ranks, len(strategy.stages)
    expected = f"{strategy.path} describes {stages * size} ranks ({stages} pipeline stages of {size})"
    if len(files) < stages * size:
        missing = files[0].parent.with_name(f"rank_{len(files)}")
        raise BridgeError(f"{missing} is missing: {expected}. Gather the folders of all nodes there. {_OWN_STRATEGY}")
    if len(files) > stages * size:
        raise BridgeError(
            f"{expected}, so it has no place for {files[stages * size]}. A later stage's strategy file, such as "
            f"ckpt_strategy_rank_{stages * size}.ckpt, may be missing. {_OWN_STRATEGY}"
        )
    return size


def _require_same_step(tensors: Mapping[str, Saved], counters: dict[str, tuple[Path, bytes]]) -> None:
    """Refuse rank files that were saved at different steps. File names can be wrong, or be the same in two runs."""
    for name in _COUNTERS:
        if name in tensors:
            saved, value = tensors[name], tensors[name].head(8)
            first, expected = counters.setdefault(name, (saved.path, value))
            if value != expected:
                raise BridgeError(
                    f"{saved.path} and {first} were saved at different steps: their {name} differs. "
                    "Use the files of one save."
                )


@dataclass
class _Merger:
    strategy: Strategy
    account: Account
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)
    strays: dict[str, Path] = field(default_factory=dict)  # held by a stage that does not list them
    drifted: list[str] = field(default_factory=list)
    complete_copies: set[bool] = field(default_factory=set)
    # For each tensor that is cut and not constant, whether its slices all start alike.
    alike: dict[str, bool] = field(default_factory=dict)

    def add_stage(
        self,
        stage: Mapping[str, Listed],
        held: Mapping[str, Mapping[int, Saved]],
        files: Sequence[Path],
        skipped: Iterable[str],
    ) -> None:
        if stage.keys().isdisjoint([*held, *skipped]):
            raise BridgeError(
                f"{next(iter(stage.values())).path} lists {some_of(stage, 3)}, but {files[0]} and the other files "
                f"of its stage hold none of them. {_OWN_STRATEGY}"
            )
        parts_of: dict[Layout, list[Shape]] = {}
        for name, slices in held.items():
            if name not in stage:
                self.strays[name] = next(iter(slices.values())).path
            elif name not in self.tensors:  # Of a weight that stages share, MindSpore takes the first stage's.
                layout = stage[name].layout
                if layout not in parts_of:
                    parts_of[layout] = [() if layout.is_whole else layout.part_of(rank) for rank in range(len(files))]
                self._add(name, stage[name], slices, parts_of[layout], files)

    def _add(
        self, name: str, listed: Listed, slices: Mapping[int, Saved], parts: Sequence[Shape], files: Sequence[Path]
    ) -> None:
        remedy = f"It does not fit {listed.path}. {_OWN_STRATEGY}"
        info = _one_info(name, slices.values(), remedy)
        copies: dict[Shape, list[Saved]] = {part: [] for part in parts}
        for rank, saved in slices.items():
            copies[parts[rank]].append(saved)
        shape = _full_shape(name, info.shape, listed, next(iter(slices.values())).path)
        for part, holders in copies.items():
            if not holders:
                owners = some_of((str(file) for file, own in zip(files, parts, strict=True) if own == part), 3)
                raise BridgeError(
                    f"A slice of {name} is missing: {listed.path} places it in {owners}. Copy those files again. "
                    + _OWN_STRATEGY
                )
            self._compare_copies(name, holders, remedy)
        if len(copies) < len(files):
            self.complete_copies.add(len(slices) == len(files))
        if len(copies) > 1:
            samples = {holders[0].head(_SAMPLE_BYTES) for holders in copies.values()}
            values = np.frombuffer(next(iter(samples)), info.dtype.carrier)
            if len(samples) > 1 or (values != values[:1]).any():
                self.alike[name] = len(samples) == 1
        self.tensors[name] = TensorInfo(shape, info.dtype)
        self.chunks[name] = [
            chunk
            for part, holders in copies.items()
            for chunk in holders[0].chunks(tuple(index * size for index, size in zip(part, info.shape, strict=False)))
        ]

    def add_unlisted(self, name: str, copies: Mapping[int, Saved]) -> None:
        """Add a tensor that the strategy does not list. Without a layout, it can only be whole on each rank."""
        remedy = f"{self.strategy.path} has no layout for it. {_OWN_STRATEGY}"
        holders = list(copies.values())
        self.tensors[name] = _one_info(name, holders, remedy)
        self._compare_copies(name, holders, remedy)
        self.chunks[name] = list(holders[0].chunks())

    def _compare_copies(self, name: str, holders: Sequence[Saved], remedy: str) -> None:
        """A protobuf strategy has no shapes, so only the values can show that supposed copies are not."""
        if len(holders) == 1:
            return
        first, info = holders[0].head(_SAMPLE_BYTES), holders[0].info
        for other in holders[1:]:
            sample = other.head(_SAMPLE_BYTES)
            if sample == first:
                continue
            if len(info.shape) > 1 and _distance(first, sample, info.dtype) > _MAX_DRIFT:
                raise BridgeError(
                    f"{name} should be the same in {holders[0].path} and {other.path}, but it differs. {remedy}"
                )
            self.drifted.append(name)

    def finish(self, unlisted: list[str], reason_to_skip: Filter) -> Merged:
        path = self.strategy.path
        for name, file in self.strays.items():
            if name not in self.tensors:
                raise BridgeError(f"{file} holds {name}, which {path} places in another stage. {_OWN_STRATEGY}")
        if self.alike and all(self.alike.values()):
            raise BridgeError(
                f"{path} cuts {some_of(self.alike, 3)}, but all ranks hold the same values, as they do after "
                "integrated_save. Convert one rank's file, without a strategy."
            )
        listed = dict.fromkeys(itertools.chain.from_iterable(self.strategy.stages.values()))
        if absent := [name for name in listed if name not in self.tensors and not reason_to_skip(name)]:
            self.account.warnings.append(f"{path} lists tensors that no rank saved: {some_of(absent)}.")
        if self.drifted:
            names = some_of(dict.fromkeys(self.drifted))
            self.account.warnings.append(f"The ranks' copies of {names} differ. The first rank's is used.")
        redundant = all(self.complete_copies) if self.complete_copies else None
        return Merged(ChunkStore(self.tensors, self.chunks, path), unlisted, redundant)


def _one_info(name: str, holders: Iterable[Saved], remedy: str) -> TensorInfo:
    first, *others = holders
    for other in others:
        if other.info != first.info:
            raise BridgeError(f"{name} is {first.info} in {first.path}, but {other.info} in {other.path}. {remedy}")
    return first.info


def _full_shape(name: str, local: Shape, listed: Listed, file: Path) -> Shape:
    layout = listed.layout
    cuts = (1,) * len(local) if layout.is_whole else layout.cuts
    shape = tuple(size * cut for size, cut in zip(local, cuts, strict=False))
    stated = layout.full_shape if math.prod(local) > 1 or not layout.is_whole else None
    if len(cuts) != len(local) or stated not in (None, shape):
        whole = f", of shape {list(stated)}," if stated else ""
        raise BridgeError(
            f"{listed.path} cuts {name}{whole} into {' x '.join(map(str, layout.cuts))} slices, but {file} "
            f"holds a slice of shape {list(local)}. {_OWN_STRATEGY}"
        )
    with parsing(file, "rank file"):
        return checked_shape(shape)


def _distance(first: bytes, second: bytes, dtype: DType) -> float:
    """The distance between two runs of values, as a fraction of the larger one's length."""
    kind = numpy_type(dtype)
    count = min(len(first), len(second)) // dtype.itemsize
    with np.errstate(all="ignore"):
        a, b = (np.frombuffer(data, kind, count).astype(np.float64) for data in (first, second))
        return float(np.linalg.norm(a - b) / np.maximum(np.linalg.norm(a), np.linalg.norm(b)))

"""Strategy files, protobuf or JSON: each parameter's layout in each pipeline stage."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import MAX_JSON_BYTES, checked_shape, parse_json, parsing, refuse_lfs_pointer, size_of
from mcore_bridge.formats.mindspore import wire
from mcore_bridge.formats.mindspore.layout import Layout

_MERGED_NAME = re.compile(r"([0-9]{1,9})-(.*)", re.DOTALL)
_MAX_LAYOUT_BYTES = 16 << 10
_MAX_ITEMS = 1 << 20


class Listed(NamedTuple):
    layout: Layout
    path: Path


@dataclass
class Strategy:
    path: Path  # a file, or a folder of them
    files: list[Path] = field(default_factory=list)
    stages: dict[int, dict[str, Listed]] = field(default_factory=dict)
    operators: list[bytes] = field(default_factory=list)  # as protobuf, only to be written again

    @property
    def stage_ranks(self) -> int:
        return max(listed.layout.ranks for stage in self.stages.values() for listed in stage.values())

    def merged(self) -> bytes:
        """The one protobuf file that stands for all stages, as `merge_pipeline_strategys` writes it."""
        items = (
            wire.encode(1, f"{number}-{name}".encode()) + wire.encode(2, _encode_layout(listed.layout))
            for number, stage in sorted(self.stages.items())
            for name, listed in stage.items()
        )
        return wire.encode(1, 1) + wire.encode(2, *self.operators) + wire.encode(3, *items)


class _Contents(NamedTuple):
    stage: int
    operators: list[bytes]
    layouts: dict[str, Layout]


def read_strategy(path: Path) -> Strategy:
    files = sorted(p for p in path.iterdir() if p.suffix in (".ckpt", ".json")) if path.is_dir() else [path]
    if not path.exists() or not files:
        raise BridgeError(f"There is no strategy file at {path}. Name the run's strategy folder, or one merged file.")
    strategy = Strategy(path, files)
    seen = set()
    for file in files:
        if size_of(file) > MAX_JSON_BYTES:
            raise BridgeError(f"{file} is too large for a strategy file. Name a folder that holds only those.")
        refuse_lfs_pointer(file)
        data = file.read_bytes()
        if (digest := hashlib.sha256(data).digest()) not in seen:  # The ranks of a stage all write the same.
            seen.add(digest)
            with parsing(file, "MindSpore strategy file"):
                read = _read_json if file.suffix == ".json" or data.startswith(b"{") else _read_wire
                _add(strategy, read(data, file), file)
    _require_one_run(strategy)
    return strategy


def _add(strategy: Strategy, contents: _Contents, file: Path) -> None:
    if not contents.layouts:
        raise ValueError("it has no layouts")
    known_stages = len(strategy.stages)
    for name, layout in contents.layouts.items():
        merged = _MERGED_NAME.fullmatch(name)
        stage, name = (int(merged[1]), merged[2]) if merged else (contents.stage, name)
        if layout.is_disputed:
            raise BridgeError(
                f"{file} shards {name} for the optimizer and cuts two of its axes against the devices' order. "
                "MindSpore's tools read such slices in another order than the file states, so neither can be "
                "trusted. Save the weights with integrated_save, or without optimizer sharding."
            )
        earlier = strategy.stages.setdefault(stage, {}).setdefault(name, Listed(layout, file))
        if earlier.layout != layout:
            raise BridgeError(
                f"{earlier.path} and {file} cut {name} differently, so they come from different runs. "
                "Keep only the strategy files of the run that saved these weights."
            )
    if len(strategy.stages) > known_stages:
        strategy.operators += contents.operators


def _require_one_run(strategy: Strategy) -> None:
    ranks = strategy.stage_ranks
    for number in range(len(strategy.stages)):
        if number not in strategy.stages:
            raise BridgeError(
                f"{strategy.path} has no strategy file for pipeline stage {number}, such as "
                f"ckpt_strategy_rank_{number * ranks}.ckpt. Gather the files of all nodes there."
            )
        for name, (layout, file) in strategy.stages[number].items():
            if layout.ranks != ranks and not layout.is_whole:
                raise BridgeError(
                    f"{file} cuts {name} over {layout.ranks} ranks, but other parameters lie on {ranks}. "
                    "Keep only the strategy files of the run that saved these weights."
                )


def _uneven(name: str, file: Path) -> BridgeError:
    return BridgeError(
        f"{file} cuts {name} by hand or by field, which is not supported. Merge that checkpoint with MindSpore."
    )


def _read_wire(data: bytes, file: Path) -> _Contents:
    stage = 0
    operators: list[bytes] = []
    layouts: dict[str, Layout] = {}
    for count, (number, value) in enumerate(wire.fields(data, range(len(data)), (1, 2, 3))):
        if count > _MAX_ITEMS:
            raise ValueError("too many entries")
        if number == 1:  # `current_stage`, which is not the stage.
            wire.number_of([value])
            continue
        item = wire.record(data, value, once=(1, 2))
        name, body = wire.name_of(data, wire.only(item[1])), wire.span_of(wire.only(item[2]))
        if number == 2:
            if not operators:
                stage = wire.number_of([next((v for n, v in wire.fields(data, body, (1, 2)) if n == 1), 0)])
            operators.append(data[wire.span_of(value).start : wire.span_of(value).stop])
        elif len(body) > _MAX_LAYOUT_BYTES or (layout := _decode_layout(data[body.start : body.stop])) is None:
            raise _uneven(name, file)
        elif layouts.setdefault(name, layout) != layout:
            raise ValueError(f"{name} has two layouts")
    return _Contents(stage, operators, layouts)


@lru_cache(maxsize=256)  # Thousands of parameters share a handful of layouts.
def _decode_layout(data: bytes) -> Layout | None:
    """One tensor's layout, or None for an uneven one."""
    found = wire.record(data, range(len(data)), once=(1, 3, 4, 5, 6, 7), repeated=[2])

    def dims(message: wire.Value) -> tuple[int, ...]:
        return wire.numbers_of(data, wire.record(data, message, once=(), repeated=[1])[1])

    if any(len(wire.span_of(message)) for message in found[3] + found[4]) or wire.number_of(found[5]):
        return None
    maps = [dims(message) for message in found[2]]
    # One message lists an axis for each tensor axis. Of several, each lists the axes of one.
    tensor_map = tuple((axis,) for axis in maps[0]) if len(maps) == 1 else tuple(axes for axes in maps if axes)
    return Layout(dims(wire.only(found[1])), tensor_map, wire.number_of(found[6]), wire.number_of(found[7]))


def _encode_layout(layout: Layout) -> bytes:
    maps: Sequence[Sequence[int]] = layout.tensor_map
    if all(len(axes) == 1 for axes in maps):
        maps = [[axis for (axis,) in maps]]
    elif len(maps) == 1:
        maps = [*maps, []]
    messages = [(1, layout.devices), *((2, axes) for axes in maps), (3, ()), (4, ())]
    numbers = [(5, 0), (6, layout.optimizer_step), (7, layout.optimizer_size)]
    return b"".join(
        [*(wire.encode(n, wire.encode(1, *dims)) for n, dims in messages), *(wire.encode(n, v) for n, v in numbers)]
    )


def _read_json(data: bytes, file: Path) -> _Contents:
    table = parse_json(data, str(file))
    stages: list[int] = []
    operators, layouts = [], {}
    for name, item in table.get("parallel_strategy_item", {}).items():
        stages += _integers([item["stage"]])
        cuts = (wire.encode(1, *_integers(dims)) for dims in item.get("parallel_strategy") or ())
        body = wire.encode(1, stages[-1]) + wire.encode(2, *cuts)
        operators.append(wire.encode(1, name.encode()) + wire.encode(2, body))
    for name, item in table["parallel_layout_item"].items():
        name.encode()  # JSON can hold half of a surrogate pair, which no file can be written with.
        if item.get("param_split_shape") or item.get("indices_offset") or item.get("field"):
            raise _uneven(name, file)
        layouts[name] = Layout(
            _integers(item["dev_matrix"]),
            tuple(_integers(axes if isinstance(axes, list) else [axes]) or (-1,) for axes in item["tensor_map"]),
            _integers([item.get("opt_weight_shard_step", 0)])[0],
            _integers([item.get("opt_weight_shard_size", 0)])[0],
            checked_shape(item.get("tensor_shape") or ()) or None,
        )
    return _Contents(stages[0] if stages else 0, operators, layouts)


def _integers(values: Any) -> tuple[int, ...]:
    if len(values) > 32 or not all(type(value) is int and abs(value) < 1 << 31 for value in values):
        raise ValueError("a list is too long, or holds something other than small whole numbers")
    return tuple(values)

"""Joins the files in which verl saves each rank's sharded state dict."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.chunks import ChunkStore, Location
from mcore_bridge.formats.files import DIFFERENT_SAVES, parsing
from mcore_bridge.formats.fsdp.shards import parts_of
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.state_dict import load_table
from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.store import Store, TensorInfo

_MODEL_FILE = re.compile(r"model_world_size_([1-9]\d{0,5})_rank_(\d+)\.pt")


def is_rank_file(path: Path) -> bool:
    return _MODEL_FILE.fullmatch(path.name) is not None


def holds_rank_files(folder: Path) -> bool:
    return any(map(is_rank_file, folder.glob("model_world_size_*")))


def every_rank(folder: Path, kind: str = "model") -> list[Path]:
    """The files of the model, or those of the optimizer."""
    present = sorted(path.name for path in folder.iterdir() if is_rank_file(path))
    worlds = {int(match[1]) for match in map(_MODEL_FILE.fullmatch, present) if match}
    if len(worlds) > 1:
        raise BridgeError(
            f"{folder} holds the saves of {' and of '.join(map(str, sorted(worlds)))} ranks. Move the stale one away."
        )
    (world,) = worlds
    names = [f"{kind}_world_size_{world}_rank_{rank}.pt" for rank in range(world)]
    if missing := [name for name in names if not (folder / name).exists()]:
        raise BridgeError(
            f"{folder} lacks {some_of(missing)}. Gather the files of every node into this folder, or use another save."
        )
    return [folder / name for name in names]


@parsed_once
def join_ranks(folder: Path) -> tuple[Store, list[Path]]:
    """The model's whole tensors, and the files."""
    files = every_rank(folder)
    _require_one_step(files)
    return joined(files, load_table), files


def schedule_beside(file: Path) -> Any:
    """The state of the scheduler, which verl saves beside each rank's files, or None."""
    extra = file.with_name("extra_state" + file.name[file.name.index("_world_size") :])
    return load_table(extra).get("lr_scheduler") if extra.exists() else None


def _require_one_step(files: Sequence[Path]) -> None:
    """The model's files record none, but the schedulers do. The weights do not depend on one that is damaged."""
    steps: dict[int, Path] = {}
    for file in files:
        with suppress(BridgeError):
            if isinstance(saved := schedule_beside(file), dict) and isinstance(step := saved.get("last_epoch"), int):
                steps.setdefault(step, file)
    if len(steps) > 1:
        listed = some_of(f"{file.name} of step {step}" for step, file in steps.items())
        raise BridgeError(f"By its extra_state files, {files[0].parent} has {listed}. {DIFFERENT_SAVES}")


def joined(files: Sequence[Path], table_of: Callable[[Path], Mapping[Any, Any]]) -> Store:
    """Of a part that several ranks hold, the lowest one's is read."""
    tensors: dict[str, TensorInfo] = {}
    chunks: dict[str, dict[Box, Location]] = {}
    for file in files:
        with parsing(file, "sharded state dict"):
            held = {str(key): parts_of(value, f"{key} in {file}") for key, value in table_of(file).items()}
        own = {name: parts.info for name, parts in held.items() if parts}
        tensors = tensors or own
        if differing := [name for name in tensors | own if tensors.get(name) != own.get(name)]:
            raise BridgeError(f"{file} and {files[0].name} disagree on {some_of(differing)}. {DIFFERENT_SAVES}")
        for name, parts in held.items():
            for box, location in parts.chunks if parts else ():
                chunks.setdefault(name, {}).setdefault(box, location)
    if not tensors:
        raise BridgeError(f"{files[0]} holds no tensors. Name the folder that holds the model's files.")
    return ChunkStore(tensors, {name: list(chunks.get(name, {}).items()) for name in tensors}, files[0].parent)

"""The numbered saves of a run, and which of them its trainer has finished."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from mcore_bridge.checkpoints.layouts import (
    LEVELS,
    Level,
    awaits_its_export,
    folders_of,
    has_lost_its_actor,
    is_under_way,
    where_the_weights_are,
)
from mcore_bridge.checkpoints.sources import is_save
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.deepspeed.folders import POINTERS
from mcore_bridge.formats.files import read_pointer
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.manifest import MANIFEST
from mcore_bridge.transfer.sink import is_unfinished

_DEPTH = 5
_OF_MMENGINE = re.compile(r"(?:iter|epoch)_(\d+)\.pth")  # a file, or under ZeRO a folder


class Save(NamedTuple):
    step: int
    path: Path
    unfinished: str | None = None  # what shows that it is


def saves_of(run: Path) -> list[Save]:
    """The oldest first. There are none if the folder is no run, or is one that has not saved yet."""
    return sorted(_saves_in(run, _DEPTH), key=lambda save: save.step) if run.is_dir() else []


def save_at(run: Path, step: int) -> Save:
    saves = saves_of(run)
    found = [save for save in saves if save.step == step]
    if len(found) > 1:
        raise BridgeError(f"{run} has several saves of step {step}: {some_of(s.path.name for s in found)}. Name one.")
    if not found:
        steps = some_of(dict.fromkeys(str(save.step) for save in reversed(saves)), 20)
        raise BridgeError(f"{run} has no save of step {step}. Its steps: {steps}.")
    return found[0]


def _saves_in(run: Path, depth: int) -> Iterator[Save]:
    for level in LEVELS:
        folders = folders_of(level, run)
        if folders and level.step_of(folders[0]) is not None:
            kept = (folder for folder in folders if not has_lost_its_actor(folder))
            yield from _judged(run, level, {where_the_weights_are(save): level.step_of(save) or 0 for save in kept})
            return
    if named := {path: int(match[1]) for path in run.iterdir() if (match := _OF_MMENGINE.fullmatch(path.name))}:
        yield from _judged(run, Level("mmengine", _OF_MMENGINE.pattern), named)
        return
    inner = dict.fromkeys(folder for level in LEVELS for folder in folders_of(level, run) if depth and not is_save(run))
    runs = {folder: saves for folder in inner if (saves := list(_saves_in(folder, depth - 1)))}
    if len(runs) > 1:
        raise BridgeError(f"{run} holds several runs: {', '.join(folder.name for folder in runs)}. Name one of them.")
    yield from next(iter(runs.values()), ())


def _judged(run: Path, level: Level, steps: dict[Path, int]) -> Iterator[Save]:
    """A trainer moves its pointer, or writes its last file, only when all else of a save is there."""
    last = level.pointer(run) if level.pointer else None
    last = _step_pointed_at(run, steps) if last is None else last
    closed = {path for path in steps if any(any(path.glob(pattern)) for pattern in level.last_files)}
    newest = max(steps.values(), default=None)
    for path, step in steps.items():
        why = None
        if is_under_way(path) or is_unfinished(path):
            why = "it is marked as unfinished"
        elif last is not None:
            why = f"the run names step {last} as its last" if step > last else None
        elif step == newest and awaits_its_export(path):
            why = f"it has no {CONFIG} yet"
        elif path not in closed and not (path / MANIFEST).exists() and (closed or step == newest):
            sign = f"has no {level.last_files[0]}" if level.last_files else "is not yet named as the run's last"
            why = f"it {sign}, so it may not be finished"
        yield Save(step, path, why)


def _step_pointed_at(run: Path, steps: dict[Path, int]) -> int | None:
    """DeepSpeed and mmengine name their last save in a file."""
    names = (PureWindowsPath(read_pointer(run / name)).name for name in POINTERS if (run / name).is_file())
    return next((steps[run / name] for name in names if name and run / name in steps), None)

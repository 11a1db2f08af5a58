"""Finds one step's weight files: `<prefix>-<epoch>_<step>.ckpt`, alone or in `rank_<n>` folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.mindspore.weight_file import CKPT, SAFETENSORS

# What `unified_safetensors` writes, and where MindFormers has it written.
NAME_MAP, HYPER_PARAMETERS, UNIFIED = "param_name_map.json", "hyper_param.safetensors", "unified_safe"
EXTENSIONS = (SAFETENSORS, CKPT)

_RANK = re.compile(r"rank_(0|[1-9][0-9]*)")
_STEP = re.compile(r"(?:^|-)([0-9]+)_([0-9]+)$")

Step = tuple[int, int]


def parse_suffix(suffix: str) -> Step:
    match = re.fullmatch(r"([0-9]{1,18})_([0-9]{1,18})", suffix)
    if match is None:
        raise BridgeError(f"file_suffix is {suffix!r}; give <epoch>_<step> as the file names end, such as 1_1.")
    return int(match[1]), int(match[2])


def weight_files(folder: Path, extensions: Sequence[str] = EXTENSIONS) -> list[Path]:
    """The weight files of a folder. Of two formats of one save, only the first of `extensions` counts."""
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and not path.is_dir()]
    return list({p.stem: p for extension in reversed(extensions) for p in visible if p.suffix == extension}.values())


def rank_folders(path: Path) -> dict[int, Path]:
    """Those in `path`, or in the `checkpoint` folder of a run."""
    for folder in (path, path / "checkpoint"):
        matches = [_RANK.fullmatch(child.name) for child in folder.glob("rank_*") if child.is_dir()]
        if ranks := {int(match[1]): folder / match[0] for match in matches if match}:
            return dict(sorted(ranks.items()))
    return {}


def is_one_of_several_ranks(file: Path) -> bool:
    return _RANK.fullmatch(file.parent.name) is not None and len(rank_folders(file.parent.parent)) > 1


def unified_folder(path: Path) -> Path | None:
    return next((folder for folder in (path, path / UNIFIED) if (folder / NAME_MAP).is_file()), None)


def rank_files(path: Path, suffix: str | None, extensions: Sequence[str] = EXTENSIONS) -> list[Path]:
    """One file for each rank, from 0 on."""
    ranks = rank_folders(path)
    if not ranks:
        raise BridgeError(f"{path} has no rank_0 folder. Name the folder that holds the rank folders.")
    for rank, (number, folder) in enumerate(ranks.items()):
        if rank != number:
            raise BridgeError(f"{folder.with_name(f'rank_{rank}')} is missing. Gather the folders of all nodes there.")
    return files_of_step(list(ranks.values()), suffix, extensions)


def files_of_step(folders: Sequence[Path], suffix: str | None, extensions: Sequence[str] = EXTENSIONS) -> list[Path]:
    """Each folder's file of one step: the newest that any has, unless `suffix` names another."""
    saves: list[dict[Step | None, list[Path]]] = [{} for _ in folders]
    for folder, steps in zip(folders, saves, strict=True):
        for file in weight_files(folder, extensions):
            match = _STEP.search(file.stem)
            steps.setdefault((int(match[1]), int(match[2])) if match else None, []).append(file)
        if not steps:
            other = " Its files are in the other format: change --format." if weight_files(folder) else ""
            raise BridgeError(f"{folder} has no {' or '.join(extensions)} file.{other or ' Copy it again.'}")
    step = parse_suffix(suffix) if suffix else max((step for steps in saves for step in steps if step), default=None)
    for folder, steps in zip(folders, saves, strict=True):
        if step not in steps:
            raise _lacks_step(folder, step, steps, saves)
        if len(steps[step]) > 1:
            raise BridgeError(
                f"{folder} has several files that could be meant: {some_of(file.name for file in steps[step])}. "
                "Move the others away."
            )
    return [steps[step][0] for steps in saves]


def _lacks_step(
    folder: Path, step: Step | None, own: dict[Step | None, list[Path]], saves: list[dict[Step | None, list[Path]]]
) -> BridgeError:
    assert step is not None
    common = sorted((step for step in own if step and all(step in steps for steps in saves)), reverse=True)
    peer = next((f", which {steps[step][0]} is of" for steps in saves if step in steps), "")
    way_out = f"Choose a complete step with --file_suffix: {some_of(f'{e}_{s}' for e, s in common)}."
    return BridgeError(
        f"{folder} has no file of step {step[0]}_{step[1]}{peer}. It has "
        f"{some_of(file.name for files in own.values() for file in files)}. "
        + (way_out if common else "No step is complete: copy that save's files again.")
    )

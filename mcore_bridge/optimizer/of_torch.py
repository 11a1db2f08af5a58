"""The state of one of torch's optimizers: in a distributed checkpoint, the Trainer's file, or verl's."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.optimizer_state import MASTER, MOMENTS
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.contents import TRAINER_STATE
from mcore_bridge.formats.files import DIFFERENT_SAVES, folder_of, parsing, read_json
from mcore_bridge.formats.fsdp import rank_files
from mcore_bridge.formats.fsdp.distributed import optimizers_in
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.formats.state_dict import entries_of, load_table
from mcore_bridge.formats.torch_dist.container import Container, open_container
from mcore_bridge.formats.torch_dist.folders import METADATA
from mcore_bridge.mapping.store import RenamedStore, Store
from mcore_bridge.optimizer.module_names import ByModuleName
from mcore_bridge.optimizer.values import STEP, WEIGHTS_ALONE, number_in, plain, require_adam, value_in

_SCHEDULE = re.compile(r"(?:^|\.)(?:lr_)?scheduler\.(\w+)$")


def of_distributed(folder: Path, beside: Path, checkpoint: Checkpoint) -> ByModuleName:
    """`beside` is the folder in which a trainer keeps its own progress."""
    container = open_container(folder)
    if len(prefixes := optimizers_in(container)) > 1:
        raise BridgeError(f"{folder} holds several optimizers, under {some_of(sorted(prefixes))}. {WEIGHTS_ALONE}")
    prefix = next(iter(prefixes), "")
    by_kind: dict[str, dict[str, str]] = defaultdict(dict)
    for key in dict.fromkeys(name for name, _ in container.spans if name.startswith(f"{prefix}state.")):
        parameter, _, kind = key.removeprefix(f"{prefix}state.").rpartition(".")
        by_kind[kind][parameter] = key
    require_adam(by_kind, folder)
    store, files = container.tensors(
        [key for keys in by_kind.values() for key in keys.values() if key in container.entries]
    )
    with parsing(container.index, "optimizer state"):
        steps = {
            name: number_in(store, key) if key in store.tensors else container.saved_object(key)
            for name, key in by_kind[STEP].items()
        }
        groups = _groups_in(container, f"{prefix}param_groups.")
        # The optimizer's own state dict numbers the parameters, and the keys spell those numbers.
        keys = {str(key): key for _, members in groups for key in members}
        shapes = {keys[own]: store.tensors[key].shape for own, key in by_kind[MOMENTS[0]].items() if own in keys}
        by_key = _names_of(groups, lambda: _numbered(checkpoint, [members for _, members in groups], shapes, folder))
        names = {own: own for own in by_kind[MOMENTS[0]]} | {str(key): name for key, name in by_key.items()}
        steps = steps or {str(key): settings.get(STEP) for settings, members in groups for key in members}
        stores = {role: RenamedStore(store, {names[own]: k for own, k in by_kind[role].items()}) for role in MOMENTS}
    progress, read = trainers_progress(beside)
    return ByModuleName(
        folder,
        stores,
        [(settings, [by_key[key] for key in members]) for settings, members in groups],
        {names.get(own, own): step for own, step in steps.items()},
        [container.index, *files, *read],
        {"torch_schedule": _schedule_in(container)} | progress,
    )


def _schedule_in(container: Container) -> dict[str, Any] | None:
    with parsing(container.index, "scheduler's state"):
        saved = {m[1]: container.saved_object(name) for name, _ in container.spans if (m := _SCHEDULE.search(name))}
    return plain(saved, container.index) or None


def _groups_in(container: Container, prefix: str) -> list[tuple[dict[str, Any], list[Any]]]:
    """Nested, a group has a number and lists its parameters. Flat, each parameter has its group's settings."""
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in dict.fromkeys(name for name, _ in container.spans if name.startswith(prefix)):
        owner, _, setting = key.removeprefix(prefix).rpartition(".")
        tables[owner][setting] = value_in(container, key)
    if all(owner.isdigit() for owner in tables):
        return [(tables[owner], list(tables[owner].get("params") or ())) for owner in sorted(tables, key=int)]
    alike: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for parameter, table in tables.items():
        alike.setdefault(repr(sorted(plain(table, container.index).items())), (table, []))[1].append(parameter)
    return list(alike.values())


def of_file(path: Path, checkpoint: Checkpoint) -> ByModuleName:
    saved = load_table(path)
    store = store_of(entries_of(_moments_of(saved, path), path), path)
    progress, read = trainers_progress(path.parent)
    return _of_state_dict(saved, store, [path, *read], checkpoint, progress)


def of_rank_files(folder: Path, checkpoint: Checkpoint) -> ByModuleName:
    files = rank_files.every_rank(folder, "optim")
    steps: dict[Path, Any] = {}

    def moments_in(file: Path) -> dict[str, Any]:
        moments = _moments_of(saved := load_table(file), file)
        steps[file] = max((plain(own.get(STEP), file) or 0 for own in saved["state"].values()), default=0)
        if steps[file] != steps[files[0]]:
            raise BridgeError(
                f"{file} is of step {steps[file]:.0f}, and {files[0].name} of {steps[files[0]]:.0f}. {DIFFERENT_SAVES}"
            )
        return moments

    store = rank_files.joined(files, moments_in)
    schedule = plain(rank_files.schedule_beside(files[0]), files[0])
    saved = _of_state_dict(load_table(files[0]), store, files, checkpoint, {"torch_schedule": schedule})
    if folder_of(checkpoint.path) == folder:
        return saved
    masters, read = rank_files.join_ranks(folder)  # The weights are verl's gathered copy, which may be rounded.
    return replace(saved, stores={**saved.stores, MASTER: masters}, files=[*saved.files, *read])


def _moments_of(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    with parsing(path, "optimizer state"):
        require_adam({kind for own in saved["state"].values() for kind in own}, path)
        return {f"{key}/{role}": own[role] for key, own in saved["state"].items() if own for role in MOMENTS}


def _of_state_dict(
    saved: Mapping[str, Any], store: Store, files: Sequence[Path], checkpoint: Checkpoint, progress: Mapping[str, Any]
) -> ByModuleName:
    origin = files[0]
    with parsing(origin, "optimizer state"):
        groups = [(group, list(group["params"])) for group in saved["param_groups"]]
        held = {key: store.tensors[f"{key}/{MOMENTS[0]}"].shape for key, own in saved["state"].items() if own}
        names = _names_of(groups, lambda: _numbered(checkpoint, [keys for _, keys in groups], held, origin))
        steps = {
            names[key]: plain(saved["state"][key].get(STEP, group.get(STEP)), origin)
            for group, keys in groups
            for key in keys
            if key in held
        }
    stores = {role: RenamedStore(store, {names[key]: f"{key}/{role}" for key in held}) for role in MOMENTS}
    named = [(group, [names[key] for key in keys]) for group, keys in groups]
    return ByModuleName(origin, stores, named, steps, files, progress)


def _names_of(groups: Sequence[tuple[Any, list[Any]]], by_order: Callable[[], dict[Any, str]]) -> dict[Any, str]:
    if all(isinstance(key, str) for _, keys in groups for key in keys):
        return {key: key for _, keys in groups for key in keys}
    if all("param_names" in group for group, _ in groups):
        return {key: name for group, keys in groups for key, name in zip(keys, group["param_names"], strict=True)}
    return by_order()


def _numbered(
    checkpoint: Checkpoint, groups: list[list[int]], shapes: Mapping[int, Any], origin: Path
) -> dict[int, str]:
    from mcore_bridge.optimizer.numbering import names_by_number  # Only this needs transformers.

    checkpoint.account.notes.append(
        f"{origin} numbers its parameters. They were named in the order of the installed transformers' model."
    )
    return names_by_number(checkpoint.description, groups, shapes, origin)


def trainers_progress(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """What the Trainer, accelerate and slime save beside an optimizer, and the files that hold the schedule."""
    progress: dict[str, Any] = {}
    places = (folder / "scheduler.pt", folder / "scheduler.bin", folder / "lr_scheduler" / METADATA)
    files = list(filter(Path.exists, places))[:1]
    for file in files:
        is_distributed = file.name == METADATA
        schedule = _schedule_in(open_container(file.parent)) if is_distributed else plain(load_table(file), file)
        progress["torch_schedule"] = schedule
    counts = read_json(folder / TRAINER_STATE) if (folder / TRAINER_STATE).exists() else {}
    if isinstance(step := counts.get("global_step"), int):
        progress["iteration"] = step
    return progress, files

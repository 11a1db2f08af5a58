"""Finds a checkpoint's optimizer state, whichever trainer saved it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mcore_bridge.checkpoints import megatron, megatron_fsdp, zero
from mcore_bridge.checkpoints.checkpoint import TRAINING_STATE, Checkpoint
from mcore_bridge.checkpoints.layouts import saves_below
from mcore_bridge.checkpoints.optimizer_state import FOLDER, MASTER, RECORD, ROLES, SETTINGS, OptimizerState, Run
from mcore_bridge.checkpoints.sources import detect_format, is_save
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.deepspeed import folders as zero_folders
from mcore_bridge.formats.deepspeed.universal import is_universal
from mcore_bridge.formats.files import COPY_AGAIN, folder_of
from mcore_bridge.formats.fsdp.distributed import optimizers_in
from mcore_bridge.formats.fsdp.of_megatron import open_megatron_fsdp
from mcore_bridge.formats.safetensors import read_header, store_of
from mcore_bridge.formats.torch_dist.container import open_container
from mcore_bridge.formats.torch_dist.folders import METADATA
from mcore_bridge.formats.torch_dist.reader import open_torch_dist
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo
from mcore_bridge.optimizer import of_torch
from mcore_bridge.optimizer.module_names import ByModuleName, published
from mcore_bridge.optimizer.of_megatron import kind_of_state, of_megatron
from mcore_bridge.optimizer.of_megatron_fsdp import of_megatron_fsdp
from mcore_bridge.optimizer.of_zero import of_zero
from mcore_bridge.optimizer.proof import Proven
from mcore_bridge.optimizer.values import WEIGHTS_ALONE, Count

_FURTHER_FILES = ("optimizer_[0-9]*.bin", "model_[0-9]*.safetensors", "pytorch_model_[0-9]*.bin")


class Found(NamedTuple):
    kind: str  # in words
    read: Callable[[Checkpoint], OptimizerState]


def find_state(format_name: str, path: Path) -> Found | None:
    """Reads no more than indexes."""
    folder = folder_of(path)

    def named(kind: str, read: Callable[[Checkpoint], ByModuleName]) -> Found:
        return Found(kind, lambda checkpoint: published(read(checkpoint), checkpoint))

    if format_name == megatron.FORMAT:
        kind = kind_of_state(open_torch_dist(path).training_state)
        return Found(f"Megatron's, {kind}", of_megatron) if kind else None
    if format_name == megatron_fsdp.FORMAT:
        has_state = any(name.startswith("optimizer.") for name in open_megatron_fsdp(path).training_state)
        return Found("Megatron-FSDP's", of_megatron_fsdp) if has_state else None
    if (folder / FOLDER / RECORD).exists():
        return Found("mcore-bridge's", _of_our_output)
    if format_name == zero.FORMAT or zero_folders.is_checkpoint(folder):  # The Trainer also gathers the weights.
        save = zero_folders.last_save(folder)
        if is_universal(save) or (save.is_dir() and zero_folders.rank_files(save, "optim")):
            return named("DeepSpeed's", partial(of_zero, save))
    actor = folder.parent if folder.name == "huggingface" else folder
    if any(actor.glob("optim_world_size_*.pt")):
        return named("verl's", partial(of_torch.of_rank_files, actor))
    is_inner = folder.name == "model" or folder.name.startswith("pytorch_model_fsdp")
    home = folder.parent if is_inner else folder
    number = folder.name.rpartition("_")[2] if is_inner else "0"
    for place in (folder, home / f"optimizer_{number if number.isdigit() else 0}", home / "optimizer"):
        if optimizers_in(open_container(place)) if (place / METADATA).exists() else any(place.glob("*.distcp")):
            return named("torch's, distributed", partial(_of_torch, place, home))
    for file in filter(Path.exists, (home / "optimizer.pt", home / "optimizer.bin")):
        return named("torch's", partial(_of_torch, file, home))
    return None


def _of_torch(place: Path, home: Path, checkpoint: Checkpoint) -> ByModuleName:
    """accelerate numbers its models and its optimizers apart. Only under FSDP do equal numbers belong together."""
    if place.is_file():
        others = [path for pattern in _FURTHER_FILES for path in home.glob(pattern)]
    else:
        numbered = (path for path in home.glob("optimizer_[0-9]*/") if path != place)
        others = [p for p in numbered if not p.with_name(p.name.replace("optimizer", "pytorch_model_fsdp")).exists()]
    if others:
        raise BridgeError(
            f"{home} has {some_of(sorted(path.name for path in others))} too, and does not say which optimizer trained "
            f"what. If {place.name} alone trained this model, move those away. {WEIGHTS_ALONE}"
        )
    if place.is_file():
        return of_torch.of_file(place, checkpoint)
    if not (place / METADATA).exists():
        raise BridgeError(f"{place / METADATA} is missing. {COPY_AGAIN} {WEIGHTS_ALONE}")
    return of_torch.of_distributed(place, home, checkpoint)


def _save_with_state(folder: Path) -> Path | None:
    """Another one of the same run."""
    saves = (save for run in (folder, folder.parent) for save in saves_below(run, is_save))
    with suppress(BridgeError, OSError):
        return next((save for save in islice(saves, 5) if find_state(detect_format(str(save)), save)), None)
    return None


def read_state(checkpoint: Checkpoint) -> OptimizerState:
    found = find_state(checkpoint.format, checkpoint.path)
    if found is None and checkpoint.format == megatron.FORMAT:
        return of_megatron(checkpoint)  # It says what is there instead.
    if found is None:
        other = _save_with_state(folder_of(checkpoint.path))
        advice = f"{other} has, so name that." if other else WEIGHTS_ALONE
        raise BridgeError(f"{checkpoint.path} has no optimizer state that can be read. {advice}")
    return found.read(checkpoint)


def with_state(checkpoint: Checkpoint) -> Checkpoint:
    state, account = read_state(checkpoint), checkpoint.account
    account.skipped.pop(TRAINING_STATE, None)
    trained = state.stores[MASTER].tensors
    account.notes.append(
        f"Carried Adam's state for {len(trained):,} tensors, at step {state.run.step:,}. The order of the data, "
        "the random state and any loss scale do not carry over."
    )
    return replace(checkpoint, optimizer=state, files=list(dict.fromkeys([*checkpoint.files, *state.files])))


def states_to_compare(first: Checkpoint, second: Checkpoint) -> list[Store]:
    """Each role under `<tensor>/<role>`, and the step. Trainers keep unlike settings, so those only get a warning."""
    states = read_state(first), read_state(second)
    for side in (first, second):
        side.account.skipped.pop(TRAINING_STATE, None)
    for key in SETTINGS:
        ours, theirs = (state.run.values_of(key) for state in states)
        if unlike := [name for name, value in ours.items() if theirs.get(name, value) != value]:
            first.account.warnings.append(f"The two optimizers have another {key} for {some_of(unlike, 3)}.")
    return [JoinedStore(state.by_name_and_role, Count("the optimizer's step", state.run.step)) for state in states]


def _of_our_output(checkpoint: Checkpoint) -> OptimizerState:
    stores, run, files = open_saved(folder := folder_of(checkpoint.path))
    weights = checkpoint.weights
    shapes = {name: info.shape for name, info in weights.tensors.items()}
    if unfit := [name for name, info in stores[MASTER].tensors.items() if shapes.get(name) != info.shape]:
        raise BridgeError(f"{folder / FOLDER} has {some_of(unfit)}, which do not fit the model. {WEIGHTS_ALONE}")
    proven = Proven(stores[MASTER], weights, folder, "The weights were changed, or rounded a second time.")
    return OptimizerState(stores | {MASTER: proven}, run, files)


def open_saved(model_folder: Path) -> tuple[dict[str, RenamedStore], Run, list[Path]]:
    """What `--to_hf --optimizer_state` wrote beside a model."""
    folder = model_folder / FOLDER
    if not (folder / RECORD).exists():
        raise BridgeError(f"{folder / RECORD} is missing. Convert the run with --to_hf --optimizer_state.")
    run, files = Run.read(folder / RECORD), sorted(folder.glob("*.safetensors"))
    store = store_of({name: entry for file in files for name, entry in read_header(file).items()}, folder)
    names = [name for group in run.groups for name in group.tensors]
    for name in names:
        infos = [store.tensors.get(f"{name}/{role}") for role in ROLES]
        if infos[0] is None or set(infos) != {TensorInfo(infos[0].shape, FLOAT32)}:
            raise BridgeError(f"{folder} lacks a part of the state of {name}. {COPY_AGAIN}")
    stores = {role: RenamedStore(store, {name: f"{name}/{role}" for name in names}) for role in ROLES}
    return stores, run, [folder / RECORD, *files]

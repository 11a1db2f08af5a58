"""Accounts for the files beside a source as a plan does for tensors: each is used, carried over, or named."""

import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.checkpoints.sources import holds_placeholders
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import contents
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, ADAPTER_WEIGHTS, matches
from mcore_bridge.formats.huggingface.reader import SINGLE_FILE

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx", "*.h5", "*.msgpack", "*.distcp")
# These are a part of a save, by which a reader finds it, or are written anew.
_READ_IN_PASSING = (
    *("latest", "latest_universal", "last_checkpoint", "latest_checkpointed_iteration.txt", "latest_train_state.pt"),
    *("common.pt", "*.index.json", "metadata.json", "config.json", "args.json", "mcore_bridge_manifest.json", ".*"),
    "__*_*.distcp",  # One that was not read holds only training state.
)
# They have the suffix of weights, and hold none that the model lacks.
_TRAINING_STATE = (
    *("optim*", "scheduler*", "scaler*", "rng_state*", "random_states*", "training_args.bin", "*train_state.pt"),
    *("*_states.pt", "extra_state*", "distrib_optim*", "hyper_param.safetensors", "data.pt", "zero"),
    *("custom_checkpoint_*.pkl", "training_args.pkl", "trainer_state.pkl", "*_states.pkl", "dataloader*.pkl"),
)
_OTHER_SAVES = ("checkpoint-*", "global_step*", "iter_*", "epoch_*", "mp_rank_*", "rank_*", "rollout", "last", "best")


def account_for_files(folders: Iterable[Path], used: Collection[Path], account: Account) -> list[str]:
    """Tell the account of every file and subfolder in `folders` that is not among the `used`. Returns their paths."""
    places = list(dict.fromkeys(folders))
    reached = {*used, *places, *(parent for path in (*used, *places) for parent in path.parents)}
    left_out: list[str] = []
    for folder in places:
        paths = [path for path in sorted(folder.iterdir()) if path not in reached]
        paths = [path for path in paths if not matches(path.name, _READ_IN_PASSING)]
        doubts = dict(_doubts(folder, paths, used))
        account.warnings += dict.fromkeys(doubts.values())
        if rest := [path.name + "/" * path.is_dir() for path in paths if path not in doubts]:
            account.notes.append(f"Not carried over from {folder}: {some_of(rest, 10)}.")
        left_out += map(str, paths)
    return left_out


def _doubts(folder: Path, paths: Collection[Path], used: Collection[Path]) -> Iterator[tuple[Path, str]]:
    """Those that may hold something that was trained, each with its warning."""
    weights = []
    for path in paths:
        if matches(path.name, (*_OTHER_SAVES, *_TRAINING_STATE)) or contents.iteration_of(path.name):
            continue
        if _is_placeholder(path):
            continue
        home = path if path.is_dir() else folder
        of_an_adapter = path.is_dir() or matches(path.name, (*contents.PEFT.weights, ADAPTER_CONFIG))
        twin = folder / ADAPTER_WEIGHTS
        if matches(path.name, contents.PEFT.weights) and twin in used and twin.exists():
            yield path, f"{path} is a second copy of the adapter, and is not used. To use it, move {twin.name} away."
        elif of_an_adapter and (home / ADAPTER_CONFIG).exists():
            yield path, f"{folder} holds an adapter too, which is left out. Pass --adapters {home} to apply it."
        elif any(map(_holds_weights, path.glob("*") if path.is_dir() else [path])):
            weights.append(path)
    names = some_of((path.name + "/" * path.is_dir() for path in weights), 10)
    warning = f"{folder} holds weights that are left out: {names}. --additional_saved_files takes a file along."
    yield from ((path, warning) for path in weights)


def _holds_weights(file: Path) -> bool:
    if file.suffix == ".pkl":  # Anything may be pickled, but torch.save writes a zip archive.
        if matches(file.name, _TRAINING_STATE) or not file.is_file():
            return False
        with suppress(PermissionError), file.open("rb") as stream:
            return zipfile.is_zipfile(stream)
    return matches(file.name, _WEIGHTS)


def _is_placeholder(path: Path) -> bool:
    with suppress(BridgeError):
        return path.name == SINGLE_FILE and holds_placeholders(path)
    return False

"""Opens a MindSpore checkpoint of a MindFormers model."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from mcore_bridge.checkpoints import mindspore_names
from mcore_bridge.checkpoints.checkpoint import SKIPPED, TRAINING_STATE, Account, Checkpoint, OpenOptions
from mcore_bridge.checkpoints.huggingface import tidy
from mcore_bridge.checkpoints.mindspore_lora import split_lora
from mcore_bridge.checkpoints.mindspore_ranks import TEXT, Filter, merge_ranks
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.settle import settle
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface.reader import INDEX, read_index
from mcore_bridge.formats.mindspore import folders
from mcore_bridge.formats.mindspore.strategy import read_strategy
from mcore_bridge.formats.mindspore.weight_file import CKPT, SAFETENSORS, Saved, read_weight_file, store_of
from mcore_bridge.formats.paths import absolute
from mcore_bridge.mapping.store import Store
from mcore_bridge.mapping.tuning import loss_warnings

FORMAT = "mindspore"

# Lightning and others name torch's files `.ckpt` too.
_TORCH_STARTS = (b"PK", b"\x80")


def recognises(path: Path) -> bool:
    """Whether a path is a MindSpore checkpoint.

    A safetensors file is told from Hugging Face's by its tensors' names.
    """
    if not path.is_dir():
        return _is_weight_file(path)
    if folders.unified_folder(path) or any(map(folders.weight_files, folders.rank_folders(path).values())):
        return True
    files = [] if (path / INDEX).exists() else folders.weight_files(path)
    # Beside a Hugging Face model, a stray `.ckpt` is not the checkpoint.
    return bool(files) and _is_weight_file(min(files, key=lambda file: file.suffix != SAFETENSORS))


def _is_weight_file(path: Path) -> bool:
    if path.suffix == CKPT and path.is_file():
        with path.open("rb") as file:
            return not file.read(2).startswith(_TORCH_STARTS)
    with suppress(BridgeError):  # The reader of Hugging Face's files reports a damaged one.
        return path.suffix == SAFETENSORS and mindspore_names.are_mindformers(read_weight_file(path).tensors)
    return False


def open_mindspore(path: Path, options: OpenOptions) -> Checkpoint:
    def reason_to_skip(name: str) -> str | None:
        if mindspore_names.is_training_state(name):
            return TRAINING_STATE
        return SKIPPED if any(fnmatchcase(name, pattern) for pattern in options.skip) else None

    account = Account()
    stored, files = _open_stored(path, options, reason_to_skip, account)
    description = settle(read_record(folder_of(path)), options, account)
    account.warnings += loss_warnings(account.skipped.get(SKIPPED, ()))

    def view(store: Store) -> Store:
        return mindspore_names.huggingface_view(store, description, options.fused_layout, str(path))

    stored, adapter = split_lora(stored, view, str(path))
    weights = tidy(view(stored), description, options.skip, account, path)
    return Checkpoint(FORMAT, path, weights, files, description, account, adapter=adapter)


def _open_stored(path: Path, options: OpenOptions, skip: Filter, account: Account) -> tuple[Store, list[Path]]:
    if unified := folders.unified_folder(path):
        index = unified / folders.NAME_MAP
        weight_map = read_index(index)
        files = [unified / name for name in sorted(set(weight_map.values()))]
        return _open_whole(files, skip, account, index, list(weight_map)), [index, *files]
    if ranked := bool(folders.rank_folders(path)):
        files = folders.rank_files(path, options.file_suffix)
    else:
        files = folders.files_of_step([path], options.file_suffix) if path.is_dir() else [path]
    if path.is_dir():
        account.notes.append(f"Read {files[0]}{f' and {len(files) - 1} more ranks' if files[1:] else ''}.")
    if ranked and options.strategy_dir:
        strategy = read_strategy(absolute(options.strategy_dir))
        return merge_ranks(files, strategy, skip, account).weights, [*files, *strategy.files]
    if files[1:]:
        raise BridgeError(
            f"{path} has {len(files)} ranks, and only their strategy files tell how the weights were cut. "
            "Pass that folder with --strategy_dir. If each rank holds the whole model, name one rank's file."
        )
    if folders.is_one_of_several_ranks(files[0]):
        account.warnings.append(
            f"{files[0]} is one rank's file, and is read as the whole model. If the model was cut, name "
            f"{files[0].parent.parent} and pass --strategy_dir."
        )
    return _open_whole(files, skip, account, files[0]), files


def _open_whole(
    files: Sequence[Path], skip: Filter, account: Account, origin: Path, promised: Sequence[str] | None = None
) -> Store:
    tensors: dict[str, Saved] = {}
    for file in map(read_weight_file, files):
        if twice := tensors.keys() & file.tensors.keys():
            raise BridgeError(f"{file.path} and {tensors[min(twice)].path} both hold {min(twice)}. Unify them again.")
        tensors |= file.tensors
        if file.texts:
            account.skipped.setdefault(TEXT, []).extend(file.texts)
    if promised is not None and (odd := tensors.keys() ^ set(promised)):
        raise BridgeError(f"{origin} and the files that it names disagree about {min(odd)}. Unify the ranks again.")
    for name in list(tensors):
        if reason := skip(name):
            account.skipped.setdefault(reason, []).append(name)
            del tensors[name]
    return store_of(tensors, origin)

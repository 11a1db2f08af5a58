"""Opens a plain state dict: a torch.save file, `pytorch_model*.bin`, or safetensors with a trainer's names."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from mcore_bridge.checkpoints import huggingface, stacked_experts
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, OpenOptions
from mcore_bridge.checkpoints.layouts import record_folders
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.checkpoints.tensor_names import prefixes_of
from mcore_bridge.checkpoints.trained_module import open_trained
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import state_dict
from mcore_bridge.formats.deepspeed import folders
from mcore_bridge.formats.files import folder_of, read_json
from mcore_bridge.formats.huggingface import reader
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.safetensors import store_of

FORMAT = "state_dict"


def is_wrapped_safetensors(path: Path) -> bool:
    with suppress(BridgeError):  # The Hugging Face reader reports a damaged file.
        return reader.holds_weights(path) and _is_wrapped(path, reader.INDEX)
    return False


def is_huggingface_bin(path: Path) -> bool:
    return state_dict.holds_bin_files(path) and (path / CONFIG).exists() and not _is_wrapped(path, state_dict.BIN_INDEX)


def is_state_dict(path: Path) -> bool:
    if path.is_dir():
        return state_dict.holds_bin_files(path) or (folders.is_checkpoint(path) and folders.last_save(path).is_file())
    return path.suffix in state_dict.SUFFIXES and not folders.is_checkpoint(path)


def open_state_dict(path: Path, options: OpenOptions) -> Checkpoint:
    return open_trained(_as_saved(FORMAT, path, options.skip), options, record_folders(folder_of(path)), complete=False)


def open_huggingface_bin(path: Path, options: OpenOptions) -> Checkpoint:
    return open_trained(_as_saved(huggingface.FORMAT, path, options.skip), options, [path], complete=True)


def survey(path: Path, options: OpenOptions) -> Survey:
    saved = _as_saved(FORMAT, path, options.skip)
    return Survey(saved.path, saved.weights.tensors, saved.files, {"shards": len(saved.files)})


def _as_saved(format_name: str, path: Path, skip: Sequence[str]) -> Checkpoint:
    if reader.holds_weights(path):
        account = Account()
        return Checkpoint(format_name, path, *reader.open_weights(path, account.notes, skip), None, account)
    if path.is_dir() and not state_dict.holds_bin_files(path):
        path = folders.last_save(path)
    saved = state_dict.read_folder(path, skip) if path.is_dir() else state_dict.read_file(path)
    account = Account({"not a tensor of the model": saved.others} if saved.others else {}, list(saved.notes))
    return Checkpoint(format_name, path, store_of(saved.entries, path), saved.files, None, account)


def _is_wrapped(path: Path, index: str) -> bool:
    """Whether the names are other than transformers would save. A multimodal model's prefixes are its own."""
    names: Collection[str]
    names = reader.read_index(path / index) if (path / index).exists() else _as_saved(FORMAT, path, ()).weights.tensors
    if any(stacked_experts.is_shard(name) or ".base_layer." in name for name in names):
        return True
    if not any(prefix.replace("_orig_mod.", "") for prefix in prefixes_of(names)):
        return False
    config = folder_of(path) / CONFIG
    return not (config.exists() and "text_config" in read_json(config))

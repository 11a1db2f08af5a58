"""Opens what FSDP saved of a Hugging Face model: a distributed checkpoint, or verl's rank files."""

from contextlib import suppress
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import TRAINING_STATE, Account, Checkpoint, OpenOptions
from mcore_bridge.checkpoints.layouts import record_folders
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.checkpoints.trained_module import open_trained
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.fsdp import rank_files
from mcore_bridge.formats.fsdp.distributed import open_distributed
from mcore_bridge.formats.huggingface.reader import holds_weights
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA

FORMAT = "fsdp"
_OF_MEGATRON = ("decoder.layers.", "embedding.word_embeddings.")


def recognises(path: Path) -> bool:
    if rank_files.is_rank_file(path):
        return True
    if rank_files.holds_rank_files(path):  # verl may have saved the whole model beside them.
        return not holds_weights(path / "huggingface")
    if (path / METADATA).exists() and not (path / BACKENDS).exists() and not (path / COMMON).exists():
        with suppress(BridgeError):  # Megatron's reader reports a damaged index.
            return not any(mark in name for name in open_distributed(path).weights.tensors for mark in _OF_MEGATRON)
    return False


def open_fsdp(path: Path, options: OpenOptions) -> Checkpoint:
    saved = _as_saved(path)
    if not saved.weights.tensors:
        raise BridgeError(f"{path} holds only training state. Name the folder beside it that holds the model.")
    return open_trained(saved, options, record_folders(saved.path), complete=False)


def survey(path: Path, _options: OpenOptions) -> Survey:
    saved = _as_saved(path)
    return Survey(saved.path, saved.weights.tensors, saved.files, {"shards": len(saved.files)})


def _as_saved(path: Path) -> Checkpoint:
    folder = folder_of(path)
    if rank_files.holds_rank_files(folder):
        return Checkpoint(FORMAT, folder, *rank_files.join_ranks(folder), None)
    saved = open_distributed(folder)
    account = Account({TRAINING_STATE: saved.training_state} if saved.training_state else {})
    return Checkpoint(FORMAT, folder, saved.weights, saved.files, None, account)

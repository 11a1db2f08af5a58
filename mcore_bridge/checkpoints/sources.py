"""Tells a checkpoint's format from its files, and opens it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mcore_bridge.checkpoints import args_file, huggingface, megatron, megatron_legacy, mindspore, state_dict, zero
from mcore_bridge.checkpoints.checkpoint import Checkpoint, OpenOptions
from mcore_bridge.checkpoints.conform import conform
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.deepspeed import folders as deepspeed_folders
from mcore_bridge.formats.huggingface.assets import APART
from mcore_bridge.formats.huggingface.hub import is_hub_id, locate
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE, holds_weights, open_weights
from mcore_bridge.formats.megatron_legacy import is_legacy
from mcore_bridge.formats.state_dict import BIN_FILE, BIN_INDEX
from mcore_bridge.formats.torch_dist import folders

# The files by which transformers finds a folder's weights, in its order of preference.
HUGGINGFACE_ENTRIES = (SINGLE_FILE, INDEX, BIN_FILE, BIN_INDEX)


@dataclass(frozen=True)
class Source:
    format: str
    recognises: Callable[[Path], bool]
    open: Callable[[Path, OpenOptions], Checkpoint]
    survey: Callable[[Path, OpenOptions], Survey] | None = None  # for a format that `open` may need more flags for


# The first that recognises a path opens it. So a folder with both a finished model and ZeRO's files is the model.
SOURCES = (
    Source(megatron_legacy.FORMAT, is_legacy, megatron_legacy.open_megatron_legacy, megatron_legacy.survey),
    Source(megatron.FORMAT, lambda path: folders.is_root(path) or folders.is_iteration(path), megatron.open_megatron),
    Source(mindspore.FORMAT, mindspore.recognises, mindspore.open_mindspore),
    Source(state_dict.FORMAT, state_dict.is_wrapped_safetensors, state_dict.open_state_dict, state_dict.survey),
    Source(huggingface.FORMAT, holds_weights, huggingface.open_huggingface),
    Source(huggingface.FORMAT, state_dict.is_huggingface_bin, state_dict.open_huggingface_bin),
    Source(state_dict.FORMAT, state_dict.is_state_dict, state_dict.open_state_dict, state_dict.survey),
    Source(zero.FORMAT, deepspeed_folders.is_checkpoint, zero.open_zero_checkpoint, zero.survey),
)


def detect_format(name: str) -> str:
    """Downloads nothing."""
    return huggingface.FORMAT if is_hub_id(name) else _source_of(locate(name, weights=False)).format


def open_checkpoint(name: str, options: OpenOptions | None = None) -> Checkpoint:
    """`name` is a folder, a file or a hub id."""
    path = locate(name, weights=True)
    options = options or OpenOptions()
    source = _source_of(path)
    if source.format != huggingface.FORMAT and options.fallback is None:
        options = replace(options, fallback=args_file.inheritable(path).get("model"))
    checkpoint = _with_tensors_apart(conform(source.open(path, options)), options)
    if both := two_models(path):
        checkpoint.account.warnings.append(f"{both} The Megatron checkpoint was read.")
    return checkpoint


def two_models(path: Path) -> str | None:
    """For a folder with both Megatron's and Hugging Face weights, the sentences that name them and the way out."""
    entry = next((path / name for name in HUGGINGFACE_ENTRIES if (path / name).exists()), None)
    if entry is None or _source_of(path).format not in (megatron.FORMAT, megatron_legacy.FORMAT):
        return None
    iteration = path
    with suppress(BridgeError):  # A tracker that leads nowhere is reported by the reader.
        iteration = folders.iteration_folder(path)
    nameable = iteration != path and entry.name != BIN_INDEX
    way_out = "Name one of these two paths instead." if nameable else "Move one of them to a folder of its own."
    return (
        f"{path} holds two models: a Megatron checkpoint in {iteration} and Hugging Face weights in {entry}. {way_out}"
    )


def _with_tensors_apart(checkpoint: Checkpoint, options: OpenOptions) -> Checkpoint:
    """Those that an earlier conversion found outside the language model."""
    path = checkpoint.path
    file = (path.parent if path.name == SINGLE_FILE else folders.root_of(path) if path.is_dir() else path) / APART
    if checkpoint.apart or not file.is_file():
        return checkpoint
    apart = checkpoint.account.skip_matching(open_weights(file)[0], options.skip)
    return replace(checkpoint, apart=apart if apart.tensors else None, files=[*checkpoint.files, file])


def survey_checkpoint(name: str, options: OpenOptions) -> Survey | None:
    path = locate(name, weights=True)
    survey = _source_of(path).survey
    return survey(path, options) if survey else None


def _source_of(path: Path) -> Source:
    for source in SOURCES:
        if source.recognises(path):
            return source
    raise BridgeError(
        f"{path} is not a checkpoint that can be read: it has no safetensors, .bin, .pt or .pth weights, no rank "
        f"files of another trainer, and neither Megatron's {folders.TRACKER} nor its {folders.METADATA}. "
        "Name the folder or file that holds the weights."
    )

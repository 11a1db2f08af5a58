"""Tells a checkpoint's format from its files, and opens it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mcore_bridge.checkpoints import (
    args_file,
    fsdp,
    huggingface,
    megatron,
    megatron_fsdp,
    megatron_legacy,
    mindspore,
    state_dict,
    zero,
)
from mcore_bridge.checkpoints.checkpoint import Checkpoint, OpenOptions, PeftTensors
from mcore_bridge.checkpoints.conform import conform
from mcore_bridge.checkpoints.layouts import (
    TRAIN_STATE,
    Found,
    find_save,
    is_in_a_critic,
    runs_below,
    saves_below,
    why_unreadable,
)
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.checkpoints.vocabulary import with_rows_as_stored
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.deepspeed import folders as deepspeed_folders
from mcore_bridge.formats.files import folder_of, read_json
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ARGS, OUTSIDE_MODEL
from mcore_bridge.formats.huggingface.hub import is_hub_id, locate
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE, holds_weights, open_weights
from mcore_bridge.formats.ledger import Ledger, parsed_once
from mcore_bridge.formats.megatron_legacy import is_legacy
from mcore_bridge.formats.safetensors import read_header, store_of
from mcore_bridge.formats.state_dict import BIN_FILE, BIN_INDEX
from mcore_bridge.formats.torch_dist import folders
from mcore_bridge.formats.torch_dist.reader import open_torch_dist
from mcore_bridge.transfer.sink import is_being_replaced, is_unfinished

ADAPTER_ITERATION = "iteration of an adapter"
_TRIED_SAVES = 5
# The files by which transformers finds a folder's weights, in its order of preference.
HUGGINGFACE_ENTRIES = (SINGLE_FILE, INDEX, BIN_FILE, BIN_INDEX)


@dataclass(frozen=True)
class Source:
    format: str
    recognises: Callable[[Path], bool]
    open: Callable[[Path, OpenOptions], Checkpoint]
    survey: Callable[[Path, OpenOptions], Survey] | None = None  # for a format that `open` may need more flags for


def _is_megatron(path: Path) -> bool:
    if any(path.glob(f"iter_[0-9]*/model/{folders.METADATA}")):  # slime keeps a tracker for FSDP's saves too.
        return False
    return (folders.is_root(path) or folders.is_iteration(path)) and not folders.keeps_only_args(path)


def _is_adapter_iteration(path: Path) -> bool:
    return (path / ADAPTER_WEIGHTS).exists() and (path / folders.METADATA).exists() and (path / ARGS).exists()


def _open_adapter_iteration(path: Path, options: OpenOptions) -> Checkpoint:
    """What a Bridge saved of a model with LoRA: the base that it names, with the adapter not yet merged."""
    from mcore_bridge.checkpoints.base_sample import BaseSample

    name = options.model or args_file.read(path).get("mcore_model") or next(read_record(path).bases, [""])[0]
    try:
        base = open_checkpoint(str(name), replace(options, model=None))
    except BridgeError as error:
        raise BridgeError(f"{path} holds an adapter, whose base cannot be opened: {error}") from error
    if base.adapter:
        raise BridgeError(f"{path} holds an adapter for {name}, which has one too. Convert that first, and name it.")
    if sample := BaseSample.recorded_in(path):
        base.account.warnings += sample.doubts(base.weights, base.path, path)
    file = path / ADAPTER_WEIGHTS
    adapter = PeftTensors(read_json(path / ADAPTER_CONFIG), store_of(read_header(file), file), str(file))
    return replace(base, format=ADAPTER_ITERATION, path=path, adapter=adapter, files=[*base.files, file], misread=True)


# The first that recognises a path opens it. So a folder with both a finished model and ZeRO's files is the model.
SOURCES = (
    Source(ADAPTER_ITERATION, _is_adapter_iteration, _open_adapter_iteration),
    Source(megatron_legacy.FORMAT, is_legacy, megatron_legacy.open_megatron_legacy, megatron_legacy.survey),
    Source(megatron_fsdp.FORMAT, megatron_fsdp.recognises, megatron_fsdp.open_checkpoint, megatron_fsdp.survey),
    Source(fsdp.FORMAT, fsdp.recognises, fsdp.open_fsdp, fsdp.survey),
    Source(megatron.FORMAT, _is_megatron, megatron.open_megatron),
    Source(mindspore.FORMAT, mindspore.recognises, mindspore.open_mindspore),
    Source(state_dict.FORMAT, state_dict.is_wrapped_safetensors, state_dict.open_state_dict, state_dict.survey),
    Source(huggingface.FORMAT, holds_weights, huggingface.open_huggingface),
    Source(huggingface.FORMAT, state_dict.is_huggingface_bin, state_dict.open_huggingface_bin),
    Source(state_dict.FORMAT, state_dict.is_state_dict, state_dict.open_state_dict, state_dict.survey),
    Source(zero.FORMAT, deepspeed_folders.is_checkpoint, zero.open_zero_checkpoint, zero.survey),
)


def find(name: str, *, weights: bool) -> Found:
    """The save that `name` stands for: a folder, a file, a hub id, or the top of a trainer's run."""
    return _find_below(locate(name, weights=weights))


@parsed_once  # so that all steps of a job mean the same save, whatever a trainer adds meanwhile
def _find_below(path: Path) -> Found:
    if is_unfinished(home := folders.root_of(folder_of(path))) or is_being_replaced(home):
        raise BridgeError(f"{home} is the output of a job that has not finished. Wait for it, or run it again.")
    with _naming_other_saves(path):
        found = find_save(path, is_save)
    # A Bridge saves an adapter in peft's format within each iteration.
    if any(found.path.glob(f"iter_[0-9]*/{ADAPTER_WEIGHTS}")) and folders.is_root(found.path):
        iteration = folders.iteration_folder(found.path)
        return replace(found, path=iteration) if (iteration / ADAPTER_WEIGHTS).exists() else found
    return found


def is_save(path: Path) -> bool:
    """Whether a model or an adapter is read from this folder itself. One that the Trainer left hollow is not."""
    if _is_hollow(path) or _holds_only_training_state(path):
        return False
    if folders.is_root(path) and not (path / folders.TRACKER).exists() and (path / TRAIN_STATE).exists():
        return False
    return any(source.recognises(path) for source in SOURCES) or any(path.glob("adapter_model.*"))


def _holds_only_training_state(folder: Path) -> bool:
    """verl may save the model in Hugging Face's format alone, and only the optimizer in Megatron's."""
    if folder.name == "dist_ckpt" and holds_weights(folder.with_name("huggingface")):
        with suppress(BridgeError):
            return not open_torch_dist(folder).weights.tensors
    return False


def _is_hollow(folder: Path) -> bool:
    """Whether a folder's weights are empty. Under ZeRO-3 the Trainer may save placeholders, beside the real weights."""
    files = [folder / name for name in (SINGLE_FILE, ADAPTER_WEIGHTS) if (folder / name).is_file()]
    with suppress(BridgeError):
        return bool(files) and deepspeed_folders.is_checkpoint(folder) and all(map(holds_placeholders, files))
    return False


def holds_placeholders(file: Path) -> bool:
    tensors = read_header(file)
    return not tensors or any(not info.nbytes for info, _ in tensors.values())


def detect_format(name: str) -> str:
    """The format of a checkpoint. It downloads no weights."""
    if is_hub_id(name):
        return megatron.FORMAT if (locate(name, weights=False) / folders.TRACKER).exists() else huggingface.FORMAT
    return _source_of(find(name, weights=False).path).format


def open_checkpoint(name: str, options: OpenOptions | None = None) -> Checkpoint:
    """Open a checkpoint of any format. `name` is a folder, a file, a hub id, or the top of a trainer's run."""
    options, found = options or OpenOptions(), find(name, weights=True)
    with _naming_other_saves(locate(name, weights=True) if not is_hub_id(name) else found.path, options):
        checkpoint = _open(found.path, options)
    checkpoint.account.notes[:0] = found.notes
    checkpoint.account.warnings[:0] = found.warnings
    if both := two_models(found.path):
        checkpoint.account.warnings.append(f"{both} The Megatron checkpoint was read.")
    return checkpoint


def _open(path: Path, options: OpenOptions) -> Checkpoint:
    source = _source_of(path)
    may_lack_frozen_weights = source.format in (zero.FORMAT, state_dict.FORMAT, fsdp.FORMAT)
    if may_lack_frozen_weights and options.fallback is None:
        options = replace(options, fallback=next((name for name, _ in read_record(folder_of(path)).bases), None))
    checkpoint = _with_outside_model(with_rows_as_stored(conform(source.open(path, options)), options), options)
    description = checkpoint.known_description
    if description and description.as_trained and description.is_supported and not checkpoint.trained_as:
        return replace(checkpoint, trained_as=description.trained_arch)
    return checkpoint


@contextmanager
def _naming_other_saves(run: Path, options: OpenOptions | None = None) -> Iterator[None]:
    """Add to an error the run's other saves, and the first of them that opens."""
    try:
        yield
    except BridgeError as error:
        saves = [save for save in saves_below(run, is_save) if not is_in_a_critic(save, run)]
        with Ledger().recording():
            sound = next((save for save in saves[:_TRIED_SAVES] if _opens(save, options)), None)
        if sound is None:
            raise
        names = some_of((save.relative_to(run).as_posix() for save in saves), 12)
        raise type(error)(f"{error} The saves in {run}: {names}. To take one that is whole, name {sound}.") from error


def _opens(path: Path, options: OpenOptions | None) -> bool:
    """Whether a save can be opened. Without `options`, only its files are looked at."""
    with suppress(BridgeError):
        if options:
            return bool(_open(path, options))
        source = _source_of(path)
        if source.format == megatron.FORMAT:
            return bool(open_torch_dist(folders.iteration_folder(path)))
        return bool((source.survey or source.open)(path, OpenOptions()))
    return False


def two_models(path: Path) -> str | None:
    """For a folder with both Megatron's and Hugging Face weights, the sentences that name them and the way out."""
    entry = next((path / name for name in HUGGINGFACE_ENTRIES if (path / name).exists()), None)
    if entry is None or _source_of(path).format not in (megatron.FORMAT, megatron_legacy.FORMAT, megatron_fsdp.FORMAT):
        return None
    iteration = path
    with suppress(BridgeError):  # A tracker that leads nowhere is reported by the reader.
        iteration = folders.iteration_folder(path)
    nameable = iteration != path and entry.name != BIN_INDEX
    way_out = "Name one of these two paths instead." if nameable else "Move one of them to a folder of its own."
    return (
        f"{path} holds two models: a Megatron checkpoint in {iteration} and Hugging Face weights in {entry}. {way_out}"
    )


def _with_outside_model(checkpoint: Checkpoint, options: OpenOptions) -> Checkpoint:
    """Those that an earlier conversion found outside the language model."""
    path = checkpoint.path
    file = (
        path.parent if path.name == SINGLE_FILE else folders.root_of(path) if path.is_dir() else path
    ) / OUTSIDE_MODEL
    if checkpoint.outside_model or not file.is_file():
        return checkpoint
    apart = checkpoint.account.skip_matching(open_weights(file)[0], options.skip)
    return replace(checkpoint, outside_model=apart if apart.tensors else None, files=[*checkpoint.files, file])


def survey_checkpoint(name: str, options: OpenOptions) -> Survey | None:
    path = find(name, weights=True).path
    survey = _source_of(path).survey
    return survey(path, options) if survey else None


def _source_of(path: Path) -> Source:
    for source in SOURCES:
        if source.recognises(path):
            return source
    if cause := why_unreadable(path):
        raise BridgeError(f"{path} is not a checkpoint that can be read. {cause}")
    if runs := runs_below(path, is_save):
        raise BridgeError(f"{path} is not a checkpoint, but it holds {some_of(map(str, runs), 8)}. Name one of those.")
    raise BridgeError(
        f"{path} is not a checkpoint that can be read: it has no safetensors, .bin, .pt or .pth weights, no rank "
        f"files of another trainer, and neither Megatron's {folders.TRACKER} nor its {folders.METADATA}. "
        "Name the folder or file that holds the weights."
    )

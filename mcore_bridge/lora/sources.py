"""Opens adapters, and fits them to a base model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints import fsdp
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, PeftTensors
from mcore_bridge.checkpoints.layouts import saves_below
from mcore_bridge.checkpoints.megatron_factors import FACTOR
from mcore_bridge.checkpoints.record import Record, read_record
from mcore_bridge.checkpoints.sources import find, holds_placeholders, is_save
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.chunks import ChunkStore
from mcore_bridge.formats.files import folder_of, read_json
from mcore_bridge.formats.huggingface import assets
from mcore_bridge.formats.huggingface.hub import download_weights, is_hub_id, locate
from mcore_bridge.formats.pickles import archive_reader, inert
from mcore_bridge.formats.torch_dist import folders
from mcore_bridge.formats.torch_dist.reader import TorchDist, open_torch_dist
from mcore_bridge.lora import MEGATRON_ADAPTER, PEFT, peft_config, side_weights, vocabulary
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.alpha import require_alpha, with_alpha
from mcore_bridge.lora.megatron_reader import is_adapter, read_megatron_adapter, saved_head_labels
from mcore_bridge.lora.merge import merge
from mcore_bridge.lora.peft_names import unwrapped
from mcore_bridge.lora.peft_reader import read_peft
from mcore_bridge.lora.side_weights import SideWeights
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import JoinedStore, Store

_PICKLED_WEIGHTS, _TOKENIZER_CONFIG = "adapter_model.bin", "tokenizer_config.json"


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter's files, before they are matched against a model."""

    saved: PeftTensors | TorchDist
    folder: Path | None = None  # None for one that came inside a checkpoint
    files: Sequence[Path] = ()
    beside: SideWeights = field(default_factory=SideWeights)  # base tensors that the run trained and saved apart

    @property
    def record(self) -> Record:
        assert self.folder is not None
        return read_record(self.folder, self.saved.args if isinstance(self.saved, TorchDist) else None)

    @property
    def head_labels(self) -> int | None:
        if isinstance(self.saved, TorchDist):
            return saved_head_labels(self.saved)
        head = JoinedStore(self.beside, unwrapped(self.saved).tensors).tensors.get(f"{peft_config.PREFIX}score.weight")
        return head.shape[0] if head else None

    def fit(self, sites: Sites, given: Mapping[str, Any]) -> Adapter:
        if isinstance(self.saved, TorchDist):
            return read_megatron_adapter(self.saved, sites, given)
        return read_peft(self.completed(given), self.beside, sites, self.files)

    def completed(self, given: Mapping[str, Any]) -> PeftTensors:
        """A PEFT adapter with plain names and an alpha."""
        assert isinstance(self.saved, PeftTensors)
        return with_alpha(unwrapped(self.saved), given)


def adapter_folder(name: str, *, weights: bool) -> Path:
    if not is_hub_id(name):
        path = folder_of(locate(name, weights=False))
        if not (path / peft_config.CONFIG).exists():
            path = folder_of(find(str(path), weights=False).path)
            refuse_named_adapters(path)
        return path
    folder = locate(name, weights=False)
    for file in (peft_config.WEIGHTS, _PICKLED_WEIGHTS) if weights else ():
        folder = download_weights(folder, [file, *side_weights.FILES])
        if (folder / file).exists():
            return folder
    return locate(name, weights=weights)


def refuse_named_adapters(folder: Path) -> None:
    """Refuse a folder whose only saves are adapters in subfolders, where peft puts those not named "default"."""
    homes = sorted(str(config.parent) for config in folder.glob(f"*/{peft_config.CONFIG}"))
    if homes and not (folder / peft_config.CONFIG).exists() and not is_save(folder):
        raise BridgeError(
            f"{folder} is no adapter itself, but these subfolders are: {some_of(homes, 10)}. Name one of them."
        )


def adapter_format(path: Path) -> str | None:
    """The format of the adapter in a folder, or None if it holds none."""
    if (path / peft_config.CONFIG).exists():  # Beside another trainer's weights, it only describes their factors.
        return PEFT if any(path.glob("adapter_model.*")) or not is_save(path) else None
    if not ((path / folders.TRACKER).exists() or folders.is_iteration(path)) or fsdp.recognises(path):
        return None
    index = folders.iteration_folder(path) / folders.METADATA
    if not index.exists():
        return None
    with index.open("rb") as file:  # Parsing a large model's index takes seconds, and it would be done twice.
        suspect = any(b"lora_" in block or b".adapter." in block for block in iter(lambda: file.read(1 << 24), b""))
    return MEGATRON_ADAPTER if suspect and is_adapter(open_torch_dist(index.parent)) else None


def open_adapter(name: str) -> SavedAdapter:
    folder = adapter_folder(name, weights=True)
    if (folder / peft_config.CONFIG).exists():
        _refuse_hollow(folder)
        store, file = _peft_weights(folder)
        config = folder / peft_config.CONFIG
        beside, side_files = side_weights.open_side_weights(folder)
        return SavedAdapter(
            PeftTensors(read_json(config), store, str(file)), folder, [config, file, *side_files], beside
        )
    if folders.is_root(folder) or folders.is_iteration(folder):
        saved = open_torch_dist(folders.iteration_folder(folder))
        if is_adapter(saved):
            return SavedAdapter(saved, saved.folder, saved.files)
        if any(map(FACTOR.fullmatch, saved.weights.tensors)):
            raise BridgeError(f"{folder} holds its base model too. Name it as the source, not as an adapter.")
    raise BridgeError(f"{folder} is not an adapter: it has neither {peft_config.CONFIG} nor Megatron LoRA factors.")


def _refuse_hollow(folder: Path) -> None:
    """Refuse an adapter whose file is empty. Under ZeRO the factors may be in the run's own save alone."""
    file = folder / peft_config.WEIGHTS
    is_hollow = file.is_file() and holds_placeholders(file)
    if not is_hollow and any(folder.glob("adapter_model.*")):
        return
    problem = (
        f"{file} is empty, as ZeRO-3 leaves it when it does not gather the weights"
        if is_hollow
        else f"{file} is missing"
    )
    save = next(saves_below(folder, is_save), folder if is_save(folder) and not is_hollow else None)
    if save:
        raise BridgeError(
            f"{problem}. The factors are in {save}: convert that as the source, with the base as --model."
        )
    if is_hollow:
        raise BridgeError(f"{problem}. Convert the run's global_step folder, or save the adapter again.")


def _peft_weights(folder: Path) -> tuple[Store, Path]:
    file = folder / peft_config.WEIGHTS
    if file.exists() or not (folder / _PICKLED_WEIGHTS).exists():
        return safetensors.store_of(safetensors.read_header(file), file), file
    file = folder / _PICKLED_WEIGHTS
    found = {name: archive_reader.as_tensor(v, file) for name, v in inert.attributes(archive_reader.load(file)).items()}
    tensors = {name: tensor for name, tensor in found.items() if tensor}
    chunks = {name: [(whole(tensor.info.shape), tensor.location)] for name, tensor in tensors.items()}
    return ChunkStore({name: tensor.info for name, tensor in tensors.items()}, chunks, file), file


def fit_all(
    description: Description, saved: Sequence[SavedAdapter], given: Mapping[str, Any]
) -> tuple[Description, Sites, list[Adapter]]:
    """An adapter that trained a classification head makes a classifier of a language model."""
    _require_own_alphas(saved, given)
    if classifier := next((adapter for adapter in reversed(saved) if adapter.head_labels), None):
        per_token = (
            isinstance(classifier.saved, PeftTensors) and classifier.saved.config.get("task_type") == "TOKEN_CLS"
        )
        description = description.with_head(classifier.head_labels or 1, per_token)
    tokens = size = description.model.arch.vocab_size
    sites = Sites(description.model)
    for adapter in saved:
        if isinstance(adapter.saved, PeftTensors):
            size = vocabulary.size_in_training(unwrapped(adapter.saved), adapter.beside, sites, size)
        else:
            size = vocabulary.size_in_megatron(adapter.saved, description, size)
    if size != tokens:
        description = vocabulary.resized(description, size)
        sites = Sites(description.model)
    adapters = [replace(adapter.fit(sites, given), resizes=size != tokens) for adapter in saved]
    vocabulary.require_new_rows(adapters, sites, tokens)
    return description, sites, adapters


def _require_own_alphas(saved: Sequence[SavedAdapter], given: Mapping[str, Any]) -> None:
    """--lora_alpha speaks for every adapter, so it is no advice for one of several."""
    for adapter in saved if len(saved) > 1 and "lora_alpha" not in given else ():
        if adapter.folder and isinstance(adapter.saved, PeftTensors):
            remedy = f"Write the alpha that it was trained with into {adapter.folder / peft_config.CONFIG}."
            require_alpha(adapter.saved.config.get("lora_alpha"), adapter.saved.origin, remedy)


def tell(
    account: Account, base: Description, sites: Sites, saved: Sequence[SavedAdapter], adapters: Sequence[Adapter]
) -> None:
    """What a user should know of fitted adapters, whether they are merged or written alone."""
    before, after = base.model.arch.vocab_size, sites.model.arch.vocab_size
    if before != after:
        account.notes.append(f"The run resized the vocabulary from {before:,} to {after:,} tokens.")
    for files, adapter in zip(saved, adapters, strict=True):
        account.warnings += adapter.doubts()
        if files.beside.tensors and isinstance(files.saved, PeftTensors):
            account.warnings += side_weights.conflicts(files.beside, unwrapped(files.saved))
            names = some_of(file.name for file in files.files if file.name in side_weights.FILES)
            account.notes.append(f"Applied {len(files.beside.tensors):,} tensors of {names} in {files.folder}.")


def merged(
    base: Checkpoint, saved: Sequence[SavedAdapter], given: Mapping[str, Any], dtype: DType | None
) -> Checkpoint:
    description, sites, adapters = fit_all(base.description, saved, given)
    weights, account = base.weights, base.account
    tell(account, base.description, sites, saved, adapters)
    if description.model.arch.head and not base.model.arch.head:
        old_head = {Sites(base.model).head} & weights.tensors.keys()
        weights = account.skip(weights, old_head, "replaced by the adapter's classification head")
    weights, untied = merge(weights, adapters, sites, dtype)
    if untied:
        description = description.untied()
        account.notes.append("The adapter changes the embedding and the head differently, so they are no longer tied.")
    account.notes += (f"Merged {adapter.origin} into {len(adapter.factors):,} matrices." for adapter in adapters)
    files = [*base.files, *(file for adapter in adapters for file in adapter.files)]
    return replace(base, weights=weights, known_description=description, files=files, adapter=None, misread=True)


def own_tokenizer(saved: Sequence[SavedAdapter]) -> dict[str, Path]:
    """A trainer saves the tokenizer beside the adapter, with the tokens and the chat template that it added."""
    for folder in (folders.root_of(adapter.folder) for adapter in reversed(saved) if adapter.folder):
        own = {name: path for name, path in assets.find_assets(folder).items() if name != assets.CONFIG}
        if _TOKENIZER_CONFIG in own:
            return own
    return {}

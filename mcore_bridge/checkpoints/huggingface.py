"""Opens a Hugging Face checkpoint, and lays one out."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from mcore_bridge.architecture.config import Config
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions, restated
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.settle import settle
from mcore_bridge.checkpoints.tensor_names import Landmarks, find_place, take_model, without_wrappers
from mcore_bridge.checkpoints.transformers4 import with_older_spellings
from mcore_bridge.formats.files import folder_of, json_bytes
from mcore_bridge.formats.huggingface import quantisation
from mcore_bridge.formats.huggingface.asset_copies import copy_asset
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.huggingface.reader import open_weights
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

FORMAT = "huggingface"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_DTYPE = ("dtype", "torch_dtype")
_RECOMPUTED = ("*rotary_emb.inv_freq", "*rotary_emb.cos_cached", "*rotary_emb.sin_cached")


def open_huggingface(path: Path, options: OpenOptions) -> Checkpoint:
    account = Account()
    stored, files = open_weights(path, account.notes, options.skip)
    description = settle(read_record(folder_of(path)), options, account)
    return open_stored(Checkpoint(FORMAT, path, stored, files, description, account), options)


def open_stored(checkpoint: Checkpoint, options: OpenOptions) -> Checkpoint:
    """From the tensors of a Hugging Face folder as they were saved, to those that transformers would load."""
    account, origin, description = checkpoint.account, checkpoint.path, checkpoint.known_description
    weights, renamed = _with_own_names(account.skip_matching(checkpoint.weights, options.skip), checkpoint)
    tidied = replace(checkpoint, weights=tidy(weights, description, options.skip, account, origin), renamed=renamed)
    return with_plain_values(tidied, checkpoint.weights.tensors, [folder_of(origin)], options)


def _with_own_names(stored: Store, checkpoint: Checkpoint) -> tuple[Store, bool]:
    """The tensors under the names that the family's rules use.

    Also tells whether transformers may not know the stored ones. What has no place stays, for the plan to name.
    """
    description = checkpoint.known_description
    marks = Landmarks.of(description)
    if f"{marks.embedding}weight" in stored.tensors and not marks.is_wrapped(stored.tensors):
        return stored, False
    if not (description and description.is_supported):
        return without_wrappers(stored, checkpoint.account), False
    if (place := find_place(stored.tensors, description, checkpoint.path)) is None:
        return stored, False
    inside, outside = take_model(stored, place, checkpoint.account, checkpoint.path)
    # transformers itself restores the prefix of a plain decoder's backbone.
    restored = marks.backbone if place.bare and not description.model.arch.tower else ""
    renamed = any(name.removeprefix(restored) not in stored.tensors for name in inside.tensors)
    return JoinedStore(inside, outside) if outside else inside, renamed


def with_plain_values(
    checkpoint: Checkpoint, saved: Collection[str], folders: Sequence[Path], options: OpenOptions
) -> Checkpoint:
    """The weights dequantised, or with a fault that names the scheme.

    `saved` are all names, with any that were skipped.

    The scheme in the source's own `folders` holds. That of a --model only explains tensors that have none.
    """
    description = checkpoint.known_description
    if description is None:
        return checkpoint
    own = next(filter(None, map(quantisation.scheme_in, folders)), None)
    scheme = own or description.quantization
    coded = quantisation.quantised_tensors(checkpoint.weights.tensors, saved)
    if scheme and quantisation.is_readable(scheme):
        if own or (coded and quantisation.explains(scheme, saved)):
            from mcore_bridge.checkpoints.quantised import dequantised  # A pure copy is spared the import.

            checkpoint = dequantised(checkpoint, scheme, options.dequantise_to, saved)
            coded = quantisation.quantised_tensors(checkpoint.weights.tensors, saved)
        own = own if coded else None
    # A trainer's config may be that of the quantised model that it started from. A Hugging Face folder's is its own.
    if not coded and not (own and checkpoint.format == FORMAT):
        return checkpoint
    fault = quantisation.refusal(checkpoint.path, coded, checkpoint.weights.tensors, saved, own)
    return replace(checkpoint, known_description=replace(description, fault=fault))


def tidy(store: Store, description: Description | None, skip: Sequence[str], account: Account, origin: Path) -> Store:
    """Tensors with Hugging Face names, less the harmless extras that savers leave among them."""
    store = account.skip_matching(store, skip)
    store = account.skip_matching(store, _RECOMPUTED, "a buffer that the model computes itself")
    if description and Config(description.config, description.origin).flag("tie_word_embeddings"):
        marks = Landmarks.of(description)
        embedding = f"{marks.embedding}weight"
        if HEAD in store.tensors and embedding not in map(marks.published, store.tensors):
            store = RenamedStore(store, {embedding if name == HEAD else name: name for name in store.tensors})
            account.notes.append(f"The tied embedding was stored as {HEAD}.")
        store = account.skip_tied_copy(store, HEAD, embedding, origin)
    return store


def copy_assets(description: Description) -> list[OutputFile]:
    files = {name: copy_asset(name, path) for name, path in description.assets.items()}
    return list((files | {name: OutputFile.holding(name, data) for name, data in description.edited.items()}).values())


def companion_files(
    description: Description, dtype: DType | None, quantised: bool = False, assets: Sequence[OutputFile] | None = None
) -> list[OutputFile]:
    """The description as files. All are copies, but for a config that has more to state.

    `assets` are copies that were made earlier.
    """
    files = {file.name: file for file in (copy_assets(description) if assets is None else assets)}
    config = with_older_spellings(description.config, description.model)
    if dtype is not None:
        config = restated(config if config.keys() & _DTYPE else config | dict.fromkeys(_DTYPE), _DTYPE, dtype.name)
    if quantised:
        config["quantization_config"] = description.quantization
    if CONFIG not in files or config != description.config:
        files[CONFIG] = OutputFile.holding(CONFIG, json_bytes(config))
    return list(files.values())

"""Opens a Hugging Face checkpoint, and lays one out."""

from collections.abc import Sequence
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions, restated
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.settle import settle
from mcore_bridge.checkpoints.transformers4 import with_older_spellings
from mcore_bridge.formats.files import folder_of, json_bytes
from mcore_bridge.formats.huggingface.asset_copies import copy_asset
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.huggingface.reader import open_weights
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import RenamedStore, Store

FORMAT = "huggingface"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_DTYPE = ("dtype", "torch_dtype")
_COMPILED = "_orig_mod."
_RECOMPUTED = ("*rotary_emb.inv_freq", "*rotary_emb.cos_cached", "*rotary_emb.sin_cached")


def open_huggingface(path: Path, options: OpenOptions) -> Checkpoint:
    stored, files = open_weights(path)
    account = Account()
    description = settle(read_record(folder_of(path)), options, account)
    weights = tidy(stored, description, options.skip, account, path)
    checkpoint = Checkpoint(FORMAT, path, weights, files, description, account)
    if description and description.quantization:
        from mcore_bridge.checkpoints.quantised import dequantised  # A pure copy is spared the import.

        return dequantised(checkpoint, options.dequantise_to)
    return checkpoint


def tidy(store: Store, description: Description | None, skip: Sequence[str], account: Account, origin: Path) -> Store:
    """Tensors with Hugging Face names, less the harmless extras that savers leave among them."""
    store = account.skip_matching(store, skip)
    plain = {name.replace(_COMPILED, ""): name for name in store.tensors}
    if len(plain) == len(store.tensors) and plain.keys() != store.tensors.keys():
        store = RenamedStore(store, plain)
        account.notes.append(f"Removed torch.compile's {_COMPILED} from the tensor names.")
    store = account.skip_matching(store, _RECOMPUTED, "a buffer that the model computes itself")
    if description and description.config.get("tie_word_embeddings"):
        if HEAD in store.tensors and EMBEDDING not in store.tensors:
            store = RenamedStore(store, {EMBEDDING if name == HEAD else name: name for name in store.tensors})
            account.notes.append(f"The tied embedding was stored as {HEAD}.")
        store = account.skip_tied_copy(store, HEAD, EMBEDDING, origin)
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

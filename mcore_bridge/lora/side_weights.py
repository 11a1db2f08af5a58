"""Tensors that a run trained whole and saved in a file of their own, beside an adapter that peft saved."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mcore_bridge.checkpoints.checkpoint import PeftTensors
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import safetensors, state_dict
from mcore_bridge.lora.adapter import values
from mcore_bridge.lora.peft_names import plain_names, whole_name
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

# As LongLoRA, LLaVA and the fine-tuners that follow it, and ms-swift name them.
_STEMS = ("trainable_params", "non_lora_trainables", "non_lora_state_dict", "vit")
FILES = [f"{stem}{suffix}" for stem in _STEMS for suffix in (".bin", ".pt", ".pth", ".safetensors")]


class SideWeights(JoinedStore):
    """The trained tensors beside an adapter, under the names that peft gives tensors."""

    def __init__(self, stores: Mapping[Path, Store] | None = None) -> None:
        self._stores = stores or {}
        super().__init__(*self._stores.values())
        self.file_of: dict[str, Path] = {}
        for file, store in self._stores.items():
            for name in store.tensors:
                if self.file_of.setdefault(name, file) != file:
                    self._require_same(self.file_of[name], name, file, name)

    def require_same(self, name: str, other: str) -> None:
        """Refuse two spellings of one tensor that differ in their values."""
        self._require_same(self.file_of[name], name, self.file_of[other], other)

    def _require_same(self, file: Path, name: str, other_file: Path, other: str) -> None:
        if _differ(self._stores[file], name, self._stores[other_file], other):
            holders = f"{file} holds" if file == other_file else f"{file} and {other_file} hold"
            raise BridgeError(
                f"{holders} different values for {whole_name(name)}, and nothing tells which the run ended with. "
                "Move the outdated file out of the folder, or save it again without the outdated tensors."
            )


def open_side_weights(folder: Path) -> tuple[SideWeights, list[Path]]:
    """The trained tensors beside an adapter, and the files that were read."""
    files = [folder / name for name in FILES if (folder / name).exists()]
    return SideWeights({file: store for file in files if (store := _open(file))}), files


def conflicts(beside: Store, adapter: PeftTensors) -> list[str]:
    """A warning, if the adapter has its own values for some of these tensors."""
    own = {whole_name(name): name for name in adapter.tensors.tensors}
    shared = (name for name in beside.tensors if whole_name(name) in own)
    found = [whole_name(name) for name in shared if _differ(beside, name, adapter.tensors, own[whole_name(name)])]
    warning = (
        f"{adapter.origin} and a file beside it have different values for {some_of(found)}. The adapter's are used."
    )
    return [warning] if found else []


def _differ(store: Store, name: str, other_store: Store, other: str) -> bool:
    info, other_info = store.tensors[name], other_store.tensors[other]
    read = Store.read if info == other_info else values
    return info.shape != other_info.shape or not all(
        np.array_equal(read(store, name, box), read(other_store, other, box)) for box in info.blocks()
    )


def _open(file: Path) -> Store | None:
    if file.suffix == ".safetensors":
        entries = safetensors.read_header(file)
    elif state_dict.load_table(file):
        entries = state_dict.read_file(file).entries
    else:  # A run that trained nothing else still writes the file.
        return None
    store = safetensors.store_of(entries, file)
    names = plain_names(store, str(file))
    return RenamedStore(store, {name: stored for name, stored in names.items() if ".rotary_emb." not in name})

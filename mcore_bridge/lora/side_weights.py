"""Tensors that a run trained whole and saved in a file of their own, beside an adapter that peft saved."""

from pathlib import Path

import numpy as np

from mcore_bridge.checkpoints.checkpoint import PeftTensors
from mcore_bridge.errors import some_of
from mcore_bridge.formats import safetensors, state_dict
from mcore_bridge.lora.adapter import values
from mcore_bridge.lora.peft_names import plain_names, whole_name
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

# As LongLoRA, LLaVA and the fine-tuners that follow it, and ms-swift name them.
_STEMS = ("trainable_params", "non_lora_trainables", "non_lora_state_dict", "vit")
FILES = [f"{stem}{suffix}" for stem in _STEMS for suffix in (".bin", ".pt", ".pth", ".safetensors")]


def open_side_weights(folder: Path) -> tuple[Store, list[Path]]:
    """The trained tensors beside an adapter, under the names that peft gives tensors, and the files that were read."""
    files = [folder / name for name in FILES if (folder / name).exists()]
    return JoinedStore(*filter(None, map(_open, files))), files


def conflicts(beside: Store, adapter: PeftTensors) -> list[str]:
    """A warning, if the adapter has its own values for some of these tensors."""
    own = {whole_name(name): name for name in adapter.tensors.tensors}

    def differs(name: str, other: str) -> bool:
        info = beside.tensors[name]
        return info.shape != adapter.tensors.tensors[other].shape or not all(
            np.array_equal(values(beside, name, box), values(adapter.tensors, other, box)) for box in info.blocks()
        )

    found = [whole_name(n) for n in beside.tensors if whole_name(n) in own and differs(n, own[whole_name(n)])]
    warning = (
        f"{adapter.origin} and a file beside it have different values for {some_of(found)}. The adapter's are used."
    )
    return [warning] if found else []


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

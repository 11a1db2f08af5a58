"""The LoRA factors in a MindFormers checkpoint, as peft would have saved them."""

import re
from collections.abc import Callable

from mcore_bridge.checkpoints.checkpoint import PeftTensors
from mcore_bridge.checkpoints.mindspore_names import is_linear
from mcore_bridge.checkpoints.peft_state import PEFT_PREFIX
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.mapping.tuning import MERGE_FIRST

_FACTOR = re.compile(r"(.*)\.mindpet_delta_lora_([ab])", re.IGNORECASE)


def split_lora(stored: Store, view: Callable[[Store], Store], origin: str) -> tuple[Store, PeftTensors | None]:
    """The base weights and the LoRA factors, apart.

    `view` gives weights their Hugging Face names. A `lora_b` has its weight's rows, so it is unfused as that is.
    """
    modules: dict[str, dict[str, str]] = {}
    for name in stored.tensors:
        if match := _FACTOR.fullmatch(name):
            modules.setdefault(match[1], {})[match[2].lower()] = name
    if not modules:
        return stored, None
    parts: list[Store] = []
    ranks: dict[str, int] = {}
    for module, pair in modules.items():
        if len(pair) < 2:
            raise BridgeError(f"{origin} has {min(pair.values())} without the other factor. Use a complete save.")
        if not is_linear(module) or any(len(stored.tensors[name].shape) != 2 for name in pair.values()):
            raise BridgeError(f"{origin} has LoRA factors on {module}, which is no plain linear. {MERGE_FIRST}")
        b = view(RenamedStore(stored, {f"{module}.weight": pair["b"]}))
        for name in b.tensors:
            target = name.removesuffix(".weight")
            ranks[target] = stored.tensors[pair["a"]].shape[0]
            parts.append(RenamedStore(stored, {f"{PEFT_PREFIX}{target}.lora_A.weight": pair["a"]}))
            parts.append(RenamedStore(b, {f"{PEFT_PREFIX}{target}.lora_B.weight": name}))
    usual = max(ranks.values())
    config = {
        "peft_type": "LORA",
        "r": usual,
        "rank_pattern": {re.escape(target): rank for target, rank in ranks.items() if rank != usual},
        "target_modules": list(ranks),
    }
    base = RenamedStore(stored, {name: name for name in stored.tensors if not _FACTOR.fullmatch(name)})
    return base, PeftTensors(config, JoinedStore(*parts), origin)

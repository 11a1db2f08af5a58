"""Takes a Megatron checkpoint that holds a model and its adapter apart."""

import re

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.store import RenamedStore, Store

FACTOR = re.compile(r"(.*)\.(?:lora_(?:embedding_)?([AB])\.\w+(?:\.weight)?|adapter\.linear_(in|out)\.weight)")
TRAINED_WHOLE = re.compile(r"\.modules_to_save\.\w+(?=\.)")
# Where ms-swift and Megatron-Bridge keep a module that they have wrapped.
WRAPPED = re.compile(r"\.(base_layer|to_wrap|original_module)(?=\.)")

# Also the tensors of other methods, such as DoRA, which the adapter's reader then refuses by name.
_OF_AN_ADAPTER = re.compile(r"\.(adapter\.|lora_(?!blocks_)|modules_to_save\.)")
_NEVER_IN_AN_ADAPTER = "final_layernorm.weight"


def holds_only_an_adapter(store: Store) -> bool:
    names = store.tensors
    base = (WRAPPED.sub("", name) for name in names)
    return any(map(FACTOR.fullmatch, names)) and not any(name.endswith(_NEVER_IN_AN_ADAPTER) for name in base)


def split_factors(store: Store, origin: object) -> tuple[Store, Store | None]:
    """The base model under its plain names, and the adapter's tensors if there are any."""
    own = {name: name for name in store.tensors if _OF_AN_ADAPTER.search(name)}
    if not own and not any(map(WRAPPED.search, store.tensors)):
        return store, None
    base: dict[str, str] = {}
    for name in store.tensors:
        if name not in own and base.setdefault(plain := WRAPPED.sub("", name), name) != name:
            raise BridgeError(f"{origin} holds {plain} twice, as {base[plain]} and as {name}. Use another save.")
    # A save may leave out the frozen original of a module that was trained whole.
    trained = {TRAINED_WHOLE.sub("", name): name for name in own if TRAINED_WHOLE.search(name)}
    if holds_only_an_adapter(store):
        raise BridgeError(
            f"{origin} is an adapter without its base model. `mcore-bridge convert {origin} --model BASE` merges them."
        )
    return RenamedStore(store, trained | base), RenamedStore(store, own) if own else None

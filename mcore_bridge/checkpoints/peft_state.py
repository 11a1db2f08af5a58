"""Takes the state dict of a model under peft apart, into the base weights and the adapter as peft would save it."""

import re
from collections.abc import Sequence
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Account, PeftTensors
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import read_json
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG
from mcore_bridge.formats.paths import path_of
from mcore_bridge.mapping.store import RenamedStore, Store

PEFT_PREFIX = "base_model.model."

_FACTOR = re.compile(
    r"(?P<module>.*\.lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|.*\.trainable_tokens_delta)"
    r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?(?P<rest>\.weight|\.bias|)"
)
_TRAINED_WHOLE = re.compile(r"(?P<module>.*)\.modules_to_save\.(?P<adapter>[^.]+)(?P<rest>\..*)")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_TRAINED_BIASES = {"all": ".bias", "lora_only": ".base_layer.bias"}


def is_factor(name: str) -> bool:
    return _FACTOR.fullmatch(name) is not None


def split_adapter(
    store: Store, config: str | None, folders: Sequence[Path], origin: Path, account: Account
) -> tuple[Store, PeftTensors | None]:
    """A state dict's base weights and its PEFT adapter, apart.

    `config` is the file or folder that the user named; otherwise it is looked for in `folders`.
    """
    base: dict[str, str] = {}
    adapters: dict[str, dict[str, str]] = {}
    for name in store.tensors:
        if match := _FACTOR.fullmatch(name) or _TRAINED_WHOLE.fullmatch(name):
            rest = "" if match["module"].endswith("magnitude_vector") else match["rest"]
            adapters.setdefault(match["adapter"] or "default", {})[PEFT_PREFIX + match["module"] + rest] = name
        else:
            base[_WRAPPERS.sub("", name)] = name
    if not adapters:
        if config:
            raise BridgeError(f"{origin} holds no LoRA weights for {config} to describe. Leave --adapter_config out.")
        return store, None
    chosen = min(adapters)
    if len(adapters) > 1:  # peft saves each further adapter's config in a folder of the adapter's name.
        chosen = find_config(config, folders, origin).absolute().parent.name if config else ""
        if chosen not in adapters:
            raise BridgeError(
                f"{origin} holds several adapters: {some_of(sorted(adapters))}. Choose one: put its {ADAPTER_CONFIG} "
                "in a folder of the adapter's name, and pass that folder as --adapter_config."
            )
        others = sorted(adapters.keys() - {chosen})
        account.skip(store, (name for other in others for name in adapters[other].values()), "another adapter")
        account.warnings.append(f"{origin} holds the adapters {some_of(others)} too. Only {chosen} is used.")
    tuned = adapters[chosen]
    settings = read_json(find_config(config, folders, origin))
    # peft trains these in place, so the base has them too, but the model that an adapter alone is put on has not.
    if ending := _TRAINED_BIASES.get(str(settings.get("bias"))):
        biases = (name for name in base.values() if name.endswith(ending) and ".original_module." not in name)
        tuned |= {PEFT_PREFIX + name: name for name in biases}
    return RenamedStore(store, base), PeftTensors(settings, RenamedStore(store, tuned), str(origin))


def find_config(named: str | None, folders: Sequence[Path], origin: Path) -> Path:
    if named:
        path = path_of(named) / ADAPTER_CONFIG if path_of(named).is_dir() else path_of(named)
        if not path.exists():
            raise BridgeError(f"{path} does not exist. Give --adapter_config the run's {ADAPTER_CONFIG}.")
        return path
    for folder in folders:
        if (folder / ADAPTER_CONFIG).exists():
            return folder / ADAPTER_CONFIG
    raise BridgeError(
        f"{origin} holds LoRA weights, and no checkpoint file holds their alpha. "
        f"Name the run's PEFT config ({ADAPTER_CONFIG}) with --adapter_config."
    )

"""The names in a saved PEFT adapter, less what the trainer's wrappers added to them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from mcore_bridge.checkpoints.checkpoint import PeftTensors
from mcore_bridge.checkpoints.peft_state import PEFT_PREFIX
from mcore_bridge.checkpoints.tensor_names import WRAPPERS
from mcore_bridge.errors import BridgeError
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.store import RenamedStore, Store

FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"

# In a name, or in a regular expression for one.
_WRAPPER = re.compile(rf"(?<!\w)({'|'.join(sorted(WRAPPERS))})\\?\.")
_ADAPTER_NAME = re.compile(
    r"(\.lora_(?:embedding_)?[AB]|\.lora_magnitude_vector|\.trainable_tokens_delta|\.modules_to_save)"
    r"\.(?!weight$|bias$)[^.]+(?=$|\.)"
)
_COPY = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
# What a language model's own modules start with, by the class and the version of transformers that loaded it.
_LEAD = re.compile(r"(?:(?:model|language_model|text_model)\.)*(?=(?:embed_tokens|layers|norm)(?:\.|$))")
_SETTINGS_WITH_NAMES = (
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices"),
)


def plain_names(store: Store, origin: str) -> dict[str, str]:
    """For each name as peft's own save has it, the stored one."""
    names: dict[str, str] = {}
    for stored in store.tensors:
        name = _ADAPTER_NAME.sub(r"\1", _WRAPPER.sub("", stored)).rpartition(PEFT_PREFIX)[2]
        if names.setdefault(PEFT_PREFIX + name, stored) != stored:
            raise BridgeError(
                f"{origin} holds {name} twice, as {names[PEFT_PREFIX + name]} and as {stored}. Save one adapter "
                "alone, with peft's save_pretrained."
            )
    # Of a module that is trained whole, peft may save the trained copy twice, and the frozen original too.
    for kind in ("modules_to_save", "original_module"):
        for name in [name for name in names if f".{kind}." in name]:
            names.setdefault(_COPY.sub("", name), names.pop(name))
    return names


def unwrapped(saved: PeftTensors) -> PeftTensors:
    tensors = RenamedStore(saved.tensors, plain_names(saved.tensors, saved.origin))
    return replace(saved, config=_respelled(saved.config, lambda name: _WRAPPER.sub("", name)), tensors=tensors)


def whole_name(stored: str) -> str:
    """The name of the model's own tensor that a saved one stands for."""
    return re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", stored.removeprefix(PEFT_PREFIX))


def lead_of(names: Iterable[str]) -> str | None:
    """What stands before `layers` in these modules' names."""
    return next((match[0] for name in names if (match := _LEAD.match(name.removeprefix(PEFT_PREFIX)))), None)


def with_lead(name: str, lead: str | None) -> str:
    match = _LEAD.match(name)
    return lead + name[match.end() :] if match and lead is not None else name


def in_whole_model(name: str, sites: Sites) -> str:
    """An adapter tensor's name in the whole model.

    An adapter may have been trained on a vision model's language model alone, or on a model without its head.
    """
    if sites.model.arch.tower:
        return with_lead(re.sub(r"^language_model\.(?=lm_head)", "", name), sites.model.family.prefix)
    return with_lead(name, sites.model.family.prefix) if lead_of([name]) == "" else name


def for_whole_model(saved: PeftTensors, sites: Sites) -> PeftTensors:
    """The same tensors and settings, under names that peft finds in the whole model."""
    theirs, ours = lead_of(saved.tensors.tensors), lead_of([sites.in_memory(sites.embedding)])
    if theirs is None or ours is None or theirs == ours:
        return saved
    dots = r"\\?\.".join(theirs.split("."))
    lead = re.compile(rf"(?<![\w.]){dots}(?=\(?(embed_tokens|layers|norm\b))")

    def moved(name: str) -> str:
        name = in_whole_model(name.removeprefix(PEFT_PREFIX), sites)
        return (
            sites.with_module_prefix(sites.published(name))
            if sites.model.family.module_prefixes
            else with_lead(name, ours)
        )

    names = {PEFT_PREFIX + moved(name): name for name in saved.tensors.tensors}
    config = _respelled(saved.config, lambda name: lead.sub(ours, name))
    if config.get("modules_to_save"):  # A short name may now mean a module of the tower too.
        modules = {name.removeprefix(PEFT_PREFIX).rpartition(".")[0] for name in names if not FACTOR.fullmatch(name)}
        ends = tuple(f"{end}." for end in config["modules_to_save"])
        config["modules_to_save"] = sorted(m for m in modules if any(end in f"{m}." for end in ends))
    return replace(saved, config=config, tensors=RenamedStore(saved.tensors, names))


def _respelled(config: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {changed(key): own for key, own in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, str) else value

    return {key: changed(value) if key in _SETTINGS_WITH_NAMES else value for key, value in config.items()}

"""Generation configs. Each is a transformers `GenerationConfig`, or the dict of one."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from mcore_bridge.errors import BridgeError
from mcore_bridge.training.processors import tokenizer_of

Settings = TypeVar("Settings")

_ALWAYS_THE_MODELS = ("num_beams", "no_repeat_ngram_size")
# With these set, `generate` may rebuild the config from the model's and lose what was merged.
_PROVENANCE = ("_from_model_config", "_original_object_hash")


def merge_generation_config(model_config: Any, new_config: Settings) -> Settings:
    """A copy of `new_config` in which the fields that are None, and the two of beam search, are the model's."""
    merged = copy.deepcopy(new_config)
    fields = _fields(merged)
    if model_config is None:
        return merged
    original = _fields(model_config)
    for name in _ALWAYS_THE_MODELS:
        if isinstance(merged, Mapping):
            fields.pop(name, None)
        else:
            fields[name] = vars(type(merged)()).get(name)
    for name, value in original.items():
        if name in _ALWAYS_THE_MODELS or (fields.get(name) is None and name not in _PROVENANCE):
            fields[name] = copy.deepcopy(value)
    return merged


def add_stop_words(generation_config: Any, stop_words: str | Iterable[str], processor: Any) -> list[str]:
    """Add each word that is one token to the EOS ids, in place. Returns the others, which an id cannot stop at.

    A config without an EOS id gets the tokenizer's first, so that generation still ends there.
    """
    tokenizer, fields = tokenizer_of(processor), _fields(generation_config)
    present = fields.get("eos_token_id")
    present = tokenizer.eos_token_id if present is None else present
    ids = list(present) if isinstance(present, list | tuple) else [] if present is None else [present]
    if not all(isinstance(token, int) for token in ids):
        raise BridgeError(f"The generation config's eos_token_id is {present!r}; it must be an id or a list of ids.")
    added, left = [], []
    for word in [stop_words] if isinstance(stop_words, str) else stop_words:
        tokens = tokenizer.encode(word, add_special_tokens=False)
        unknown = tokens == [tokenizer.unk_token_id] and word != tokenizer.unk_token
        if len(tokens) == 1 and not unknown:
            added += tokens
        else:
            left.append(word)
    if added:
        fields["eos_token_id"] = list(dict.fromkeys([*ids, *added]))
    return left


def _fields(config: Any) -> Any:
    return config if isinstance(config, Mapping) else vars(config)

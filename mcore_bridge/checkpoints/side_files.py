"""The tokenizer, templates and generation config of a model, where two places each have some."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.restating import with_text_settings
from mcore_bridge.checkpoints.checkpoint import Account, Description
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import json_bytes, parse_json, read_json
from mcore_bridge.formats.huggingface.assets import (
    FAST_TOKENIZER,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    matches,
)
from mcore_bridge.formats.huggingface.tokenizer_facts import TokenizerFacts
from mcore_bridge.formats.ledger import Stamp

# Left from another tokenizer, these would override a part of this one's settings.
_OVERRIDING = ("chat_template", "additional_chat_templates", "special_tokens_map", "added_tokens")
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def overlaid(lower: Mapping[str, Path], upper: Mapping[str, Path]) -> dict[str, Path]:
    """The files of `upper`, and those of `lower` that would not mix two tokenizers."""
    whole = any(matches(name, (FAST_TOKENIZER, *VOCABULARIES)) for name in upper)

    def gives_way(name: str) -> bool:
        return matches(name, TOKENIZER) if whole else TOKENIZER_CONFIG in upper and name.startswith(_OVERRIDING)

    return {name: path for name, path in lower.items() if not gives_way(name)} | dict(upper)


def same_vocabulary(first: Mapping[str, Path], second: Mapping[str, Path]) -> bool:
    """Whether two tokenizers are the same, byte for byte, which spares parsing them."""
    patterns = (FAST_TOKENIZER, "added_tokens.json", *VOCABULARIES)
    ours, theirs = (
        {name: path for name, path in files.items() if matches(name, patterns) and path.is_file()}
        for files in (first, second)
    )
    return ours.keys() == theirs.keys() and all(
        path == theirs[name] or Stamp.of_content(path) == Stamp.of_content(theirs[name]) for name, path in ours.items()
    )


def differing_side_files(used: Description, run: Mapping[str, Path]) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that the run's files state otherwise, with both values. A file saved anew differs in none."""
    ours, theirs = TokenizerFacts(used.assets), TokenizerFacts(run)
    pairs: dict[str, tuple[Any, Any]] = {
        "chat_template": (ours.chat_template, theirs.chat_template),
        "eos_token": (ours.special_token("eos_token"), theirs.special_token("eos_token")),
    }
    if GENERATION_CONFIG in run:
        stated = _listed(_generation_settings(replace(used, assets=run, edited={})).get("eos_token_id"))
        pairs["eos_token_id"] = sorted(_end_ids(used)), sorted(stated) or None
    if not same_vocabulary(used.assets, run) and theirs.size:
        pairs["the number of tokens"] = ours.size, theirs.size
    for name, (value, other) in pairs.items():
        if other is not None and value != other:
            yield name, _brief(value), _brief(other)


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:50]}... ({len(text):,} characters)"


def with_end_of_sequence(description: Description, account: Account) -> Description:
    """Add the tokenizer's end-of-sequence token to the generation config.

    Generation stops at the generation config's ids alone, and a trainer changes only the tokenizer's.
    """
    facts = TokenizerFacts(description.assets)
    token = facts.special_token("eos_token")
    end, known = facts.id_of(token), _end_ids(description)
    if end is None or end in known:
        return description
    if not known:  # as in a config that was rebuilt
        ids = {key: facts.id_of(facts.special_token(key.removesuffix("_id"))) for key in _SPECIAL_IDS}
        stated = {key: id_ for key, id_ in ids.items() if id_ is not None and _text(description).get(key) is None}
        description = description.with_config(with_text_settings(description.model.family, description.config, stated))
    settings = _generation_settings(description) | {"eos_token_id": [end, *known] if known else end}
    settings.pop("_from_model_config", None)  # transformers could rebuild the settings from config.json.
    account.notes.append(f"Added the tokenizer's end of sequence, {token} (id {end}), to {GENERATION_CONFIG}.")
    return replace(description, edited={**description.edited, GENERATION_CONFIG: json_bytes(settings)})


def _text(description: Description) -> dict[str, Any]:
    text = description.config.get("text_config")
    return (text if isinstance(text, dict) else {}) | {k: v for k, v in description.config.items() if v is not None}


def _generation_settings(description: Description) -> dict[str, Any]:
    """The settings that a new generation config starts from.

    Once a generation config exists, transformers no longer takes the special ids from config.json.
    """
    if GENERATION_CONFIG in description.edited:
        return parse_json(description.edited[GENERATION_CONFIG], GENERATION_CONFIG)
    with suppress(BridgeError, KeyError):  # Whoever copies a broken one refuses it.
        return read_json(description.assets[GENERATION_CONFIG])
    return {key: _text(description)[key] for key in _SPECIAL_IDS if _text(description).get(key) is not None}


def _end_ids(description: Description) -> list[int]:
    return _listed(_generation_settings(description).get("eos_token_id", _text(description).get("eos_token_id")))


def _listed(ids: Any) -> list[int]:
    return [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if isinstance(id_, int)]

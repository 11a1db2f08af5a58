"""The few things that a conversion must know of a tokenizer, read from its files without loading it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import decode_text, parsing, read_json, read_small
from mcore_bridge.formats.huggingface.assets import FAST_TOKENIZER, TOKENIZER_CONFIG
from mcore_bridge.formats.mindspore import wire

_HEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class TokenizerFacts:
    """What a broken file would have told is unknown here. Whoever copies that file refuses it."""

    files: Mapping[str, Path]

    def _table(self, name: str) -> dict[str, Any]:
        with suppress(BridgeError):
            return read_json(self.files[name]) if name in self.files else {}
        return {}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._table("special_tokens_map.json") | self._table(TOKENIZER_CONFIG)

    def special_token(self, role: str) -> str | None:
        """The tokenizer's token for a `role`, such as `eos_token`."""
        token = self._settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    @property
    def chat_template(self) -> object:
        with suppress(BridgeError, KeyError, UnicodeError):
            return decode_text(read_small(self.files["chat_template.jinja"]))
        return self._settings.get("chat_template") or self._table("chat_template.json").get("chat_template")

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self._added[token] if token in self._added else self._vocabulary.get(token)

    @cached_property
    def size(self) -> int | None:
        """One more than the highest id. It takes parsing the whole vocabulary."""
        return 1 + max((*self._vocabulary.values(), *self._added.values())) if self._vocabulary else None

    @property
    def tokens(self) -> dict[int, str]:
        return {id_: token for token, id_ in (self._vocabulary | self._added).items()}

    @property
    def end_of_added(self) -> int:
        """One more than the highest id of an added token, which is known without parsing the vocabulary."""
        return 1 + max(self._added.values(), default=-1)

    @cached_property
    def _added(self) -> dict[str, int]:
        added = dict(self._table("added_tokens.json"))
        with suppress(BridgeError), parsing("a tokenizer", "tokenizer"):
            listed = self._settings.get("added_tokens_decoder") or {}
            added |= {token["content"]: int(id_) for id_, token in listed.items()}
            added |= {token["content"]: token["id"] for token in self._fast_added()}
        return {token: id_ for token, id_ in added.items() if isinstance(id_, int)}

    def _fast_added(self) -> list[dict[str, Any]]:
        """The added tokens of tokenizer.json.

        They stand at the top of tokenizer.json, so the megabytes below them are seldom needed.
        """
        with suppress(KeyError, OSError, ValueError), self.files[FAST_TOKENIZER].open("rb") as file:
            rest = decode_text(file.read(_HEAD_BYTES), "ignore").partition('"added_tokens":')[2]
            return json.JSONDecoder().raw_decode(rest.lstrip())[0]
        return self._table(FAST_TOKENIZER).get("added_tokens", [])

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        with suppress(BridgeError), parsing("a tokenizer", "tokenizer"):
            found = self._table(FAST_TOKENIZER).get("model", {}).get("vocab") or self._table("vocab.json")
            if isinstance(found, list):  # Unigram's pieces, with their scores
                return {piece[0]: id_ for id_, piece in enumerate(found)}
            return {token: int(id_) for token, id_ in found.items()} or self._sentencepiece()
        return {}

    def _sentencepiece(self) -> dict[str, int]:
        data = read_small(self.files["tokenizer.model"])
        pieces = (piece for number, piece in wire.fields(data, range(len(data)), range(1 << 29)) if number == 1)
        return {wire.name_of(data, next(wire.fields(data, piece, [1]))[1]): id_ for id_, piece in enumerate(pieces)}

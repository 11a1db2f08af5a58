"""A conversation as pairs of query and response, or as the messages that a chat template takes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.paths import absolute

_USUAL_ROLES = ("user", "assistant")


class History(NamedTuple):
    """A conversation as turns.

    In the order of `history_to_messages`' arguments, so that `history_to_messages(*history)` undoes it.
    """

    history: list[list[Any]]  # [query, response]; None where a turn lacks one
    system: Any
    roles: list[list[str]]  # of each query and response


def history_to_messages(
    history: Iterable[Sequence[Any]], system: Any = None, roles: Sequence[Sequence[str]] | None = None
) -> list[dict[str, Any]]:
    """A query or response that is None is left out. An empty one is kept."""
    turns = list(history)
    roles = [_USUAL_ROLES] * len(turns) if roles is None else roles
    if len(roles) != len(turns):
        raise BridgeError(f"The history has {len(turns)} turns, but roles has {len(roles)}. Give a pair for each.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    for number, (turn, speakers) in enumerate(zip(turns, roles, strict=True)):
        if not (_is_pair(turn) and _is_pair(speakers)):
            raise BridgeError(f"Turn {number} of the history, and its roles, must each be a pair: query and response.")
        said = zip(speakers, turn, strict=True)
        messages += ({"role": role, "content": content} for role, content in said if content is not None)
    return messages


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def messages_to_history(messages: Iterable[Mapping[str, Any]]) -> History:
    """Turn messages into a history. Any role but the assistant's, such as a tool's, opens a turn."""
    turns: list[list[Any]] = []
    roles: list[list[str]] = []
    system = None
    for number, message in enumerate(messages):
        _require_role(message, f"Message {number}")
        role, content = message["role"], message.get("content")
        if other := [key for key, value in message.items() if key not in ("role", "content") and value is not None]:
            raise BridgeError(f"Message {number} has {some_of(other)}, which a history cannot hold. Keep the messages.")
        if content is None:
            raise BridgeError(f"Message {number} has no content. Give it one, or remove it.")
        if role == "system" and number == 0:
            system = content
        elif role != "assistant":
            turns.append([content, None])
            roles.append([role, "assistant"])
        elif turns and turns[-1][1] is None:
            turns[-1][1] = content
        else:
            turns.append([None, content])
            roles.append(list(_USUAL_ROLES))
    return History(turns, system, roles)


def read_messages(value: str | Path | Sequence[Any]) -> list[dict[str, Any]]:
    """Messages or a history: as a list, as JSON text, or in a JSON file, alone or under the key `messages`."""
    origin = "The conversation"
    found: Any = value
    if isinstance(value, str | Path):
        is_text = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
        origin = origin if is_text else str(value)
        try:
            found = json.loads(str(value) if is_text else absolute(value).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise BridgeError(f"{origin} cannot be read as JSON ({error}). Give a JSON list, or its file.") from None
    if isinstance(found, Mapping):
        found = found.get("messages")
    if isinstance(found, list | tuple) and all(map(_is_pair, found)):
        found = history_to_messages(found)
    if not isinstance(found, list | tuple) or not found:
        raise BridgeError(f"{origin} must be a list of messages, or of [query, response] pairs, with at least one.")
    for number, message in enumerate(found):
        _require_role(message, f"{origin}: message {number}")
    return [dict(message) for message in found]


def _require_role(message: object, origin: str) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise BridgeError(f'{origin} has no role. Write it as {{"role": "user", "content": "..."}}.')

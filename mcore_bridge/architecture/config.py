"""Checked access to a table of settings: a `config.json`, or the args that Megatron saved."""

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from mcore_bridge.errors import BridgeError

MOST_LAYERS, MOST_CHANNELS, MOST_ROWS = 4096, 1 << 16, 1 << 40
_WIDTHS = ("vocab_size", "hidden_size", "intermediate_size", "_dim", "_rank", "n_embd", "n_inner", "n_positions")
# A list with an entry for each layer or channel is made as soon as one of these is read.
_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "depth"), MOST_LAYERS),
    **dict.fromkeys(("num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_num_layers"), MOST_LAYERS),
    "head_dim": MOST_CHANNELS,
}


class CountError(BridgeError):
    """A count is past its limit. Unlike other faults of a config, it stops even a command that needs no model."""


class SettingError(BridgeError):
    """A setting that Megatron cannot follow."""


class Config:
    """A table of settings whose values are checked as they are read.

    `origin` names the table in errors, and `remedy` tells what to do about a setting that it lacks.

    With `deferred`, a setting that only Megatron lacks is entered there in the place of being refused.
    """

    def __init__(
        self, values: Mapping[str, Any], origin: str, remedy: str = "Add it.", deferred: dict[str, Any] | None = None
    ) -> None:
        self.values, self.origin, self._remedy, self._deferred = values, origin, remedy, deferred

    def holding(self, values: Mapping[str, Any], origin: str | None = None) -> "Config":
        return Config(values, origin or self.origin, self._remedy, self._deferred)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return self.holding({**defaults, **self.values})

    def overridden(self, **values: Any) -> "Config":
        return self.holding({**self.values, **values})

    def without(self, *keys: str) -> "Config":
        return self.holding({key: value for key, value in self.values.items() if key not in keys})

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self.number(key, default)
        if value != int(value) or value < minimum:
            self._reject(key, f"a whole number of at least {minimum}")
        if value > (limit := _LIMITS.get(key, MOST_ROWS if key.endswith(_WIDTHS) else value)):
            raise CountError(f"{self.origin}: {key} is {int(value):,}, past the limit of {limit:,}. Correct it.")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
            self._reject(key, "a number")
        return float(value)

    def flag(self, key: str, default: bool | None = False) -> bool:
        value = self._required(key, default)
        if value not in (True, False):
            self._reject(key, "true or false")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple):
            self._reject(key, "a list")
        return list(value)

    def numbers(self, key: str, count: int, default: float | None = None) -> list[float]:
        """A list of `count` numbers, for which one number may stand."""
        if not isinstance(listed := self.get(key), list | tuple):
            return [self.number(key, default)] * count
        if len(listed) != count:
            self._reject(key, f"a list of {count} numbers")
        return [self.overridden(**{key: value}).number(key) for value in listed]

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self._reject(key, "a table of settings")
        return self.holding(value, f"{self.origin} ({key})")

    def require(self, key: str, *allowed: Any) -> None:
        """Refuse, in a job with a Megatron side, a setting that is there with a value other than the `allowed` ones."""
        value = self.get(key)
        if value is not None and value not in allowed:
            self.defer(key, f"Supported: {' or '.join(map(repr, allowed))}." if allowed else "")

    def insist(self, key: str, *allowed: Any) -> None:
        """Refuse, in any job, a value other than the `allowed`: it would change the tensors' names or shapes."""
        Config(self.values, self.origin).require(key, *allowed)

    def defer(self, key: str, detail: str = "", settings: Mapping[str, Any] | None = None) -> None:
        """Refuse a setting in a job with a Megatron side. `settings` are all that tell two such models apart."""
        if self._deferred is None:
            self.refuse(key, detail)
        for name, value in (settings or {key: self.values.get(key)}).items():
            self._deferred[name] = _comparable(value)

    def refuse(self, key: str, detail: str = "") -> NoReturn:
        """Refuse a setting in any job."""
        raise SettingError(
            f"{self.origin}: {key} = {_brief(self.values.get(key))} changes what the model computes, "
            f"and the conversion cannot express it. {detail}".rstrip()
        )

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise BridgeError(f"{self.origin}: {key} is not given, and it cannot be guessed. {self._remedy}")
        return value

    def _reject(self, key: str, kind: str) -> NoReturn:
        raise BridgeError(f"{self.origin}: {key} is {_brief(self.values.get(key))}, but it must be {kind}.")


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((key, _comparable(value[key])) for key in sorted(value))
    return tuple(map(_comparable, value)) if isinstance(value, list) else value


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."

"""Reads a pickle without importing or calling anything that it names."""

import io
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import parsing

# Safety does not rest on this list, since nothing is ever called. It lets us warn the user,
# whose next tool may load the file for real.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "socket", "shutil", "runpy", "importlib", "ctypes"}
_HOSTILE_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Inert:
    """Stands for any object: it records how the pickle would have built it."""

    named: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def _ignore(self, *_: Any) -> None:
        """The items of a container class that we do not know."""

    __setitem__ = append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.named}>"


class _Table(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state dict's `_metadata`, which says nothing about its tensors."""


@lru_cache(maxsize=1024)
def _stand_in(name: str) -> type:
    return type("Inert", (Inert,), {"named": name})


class _Unpickler(pickle.Unpickler):
    origin: object

    def find_class(self, module: str, name: str) -> Any:
        builtin = module in ("builtins", "__builtin__")
        if name in _HOSTILE_BUILTINS if builtin else module.partition(".")[0] in _HOSTILE_MODULES:
            raise BridgeError(
                f"{self.origin} holds a pickle that would run code ({module}.{name}). Nothing was run. "
                "Do not load it with other tools; get the checkpoint from a source that you trust."
            )
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return _Table
        return _stand_in(f"{module}.{name}")


def loads(data: bytes, origin: object, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.origin = origin
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    with parsing(origin, "pickle"):
        return unpickler.load()


def attributes(value: Any) -> dict[str, Any]:
    """The fields of an object that was pickled in the usual way; a dict is its own fields."""
    state = value.state if isinstance(value, Inert) else value
    return state if isinstance(state, dict) else {}

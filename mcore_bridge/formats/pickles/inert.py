"""Reads a pickle without importing or calling anything that it names."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.pickles import machine

MAX_CLASSES = 4096
_MAX_NAME_LENGTH = 1024

# Safety does not rest on this list, since nothing is ever called. It lets us warn the user,
# whose next tool may load the file for real.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "socket", "shutil", "runpy", "importlib", "ctypes"}
_HOSTILE_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Inert:
    """Stands for any object: it records how the pickle would have built it."""

    named: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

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
    def __init__(self) -> None:
        """Takes no items, so that all keys pass the machine's checks."""

    def __setstate__(self, state: Any) -> None:
        """A state dict's `_metadata`, which says nothing about its tensors."""


def _size(values: Any = ()) -> tuple[Any, ...]:
    if len(values) > 64:
        raise ValueError("a size has too many axes")
    return tuple(values)


@lru_cache(maxsize=1024)
def _stand_in(name: str) -> type:
    return type("Inert", (Inert,), {"named": name})


def _find_class(module: str, name: str, origin: object) -> Any:
    builtin = module in ("builtins", "__builtin__")
    if name in _HOSTILE_BUILTINS if builtin else module.partition(".")[0] in _HOSTILE_MODULES:
        raise BridgeError(
            f"{origin} holds a pickle that would run code ({module}.{name}). Nothing was run. "
            "Do not load it with other tools; get the checkpoint from a source that you trust."
        )
    if (module, name) == ("torch", "Size"):
        return _size
    if (module, name) == ("collections", "OrderedDict"):
        return _Table
    return _stand_in(f"{module}.{name}")


def loads(data: bytes, origin: object, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    classes: dict[tuple[str, str], Any] = {}

    def find_class(module: str, name: str) -> Any:
        if (module, name) not in classes:
            if len(classes) == MAX_CLASSES or len(module) + len(name) > _MAX_NAME_LENGTH:
                raise ValueError(f"it is past the limit of {MAX_CLASSES:,} classes, or one has too long a name")
            classes[module, name] = _find_class(module, name, origin)
        return classes[module, name]

    with parsing(origin, "pickle"):
        return machine.run(data, find_class, persistent_load)


def attributes(value: Any) -> dict[str, Any]:
    """The fields of an object that was pickled in the usual way; a dict is its own fields."""
    state = value.state if isinstance(value, Inert) else value
    return state if isinstance(state, dict) else {}

"""Writes a pickle that names classes which are not imported. `pickle` itself insists on importing them."""

import pickle
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

_NEW_OBJECT, _TUPLE_AND_REDUCE = pickle.EMPTY_TUPLE + pickle.NEWOBJ, pickle.TUPLE + pickle.REDUCE


class Global(NamedTuple):
    module: str
    name: str


@dataclass(eq=False, slots=True)
class Call:
    function: Global
    args: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Instance:
    cls: Global
    state: Any = None


@dataclass(eq=False, slots=True)
class Persistent:
    id: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class LazyList:
    """A list whose items are made as they are pickled, so that they are never all in memory."""

    items: Iterable[Any]


@dataclass(eq=False, slots=True)
class LazyDict:
    pairs: Iterable[tuple[Any, Any]]


def dumps(value: Any) -> bytes:
    """Pickle a value. Uses only the opcodes of protocol 2 that torch's weights-only loader accepts."""
    emitter = _Emitter()
    emitter.emit(value)
    return b"".join((pickle.PROTO, b"\x02", emitter.out, pickle.STOP))


class _Emitter:
    def __init__(self) -> None:
        self.out = bytearray()
        self._references: dict[str | Global, bytes] = {}

    def emit(self, value: Any) -> None:
        """An index has millions of values, so the most frequent kinds come first and make few calls."""
        kind, out = type(value), self.out
        if kind is Call:
            out += self._references.get(value.function) or self._first_use(value.function)
            self._items(pickle.MARK, value.args, _TUPLE_AND_REDUCE)
        elif kind is Instance:
            out += self._references.get(value.cls) or self._first_use(value.cls)
            out += _NEW_OBJECT
            if value.state is not None:
                self.emit(value.state)
                out += pickle.BUILD
        elif kind is dict or kind is LazyDict:
            pairs = value.items() if kind is dict else value.pairs
            self._items(pickle.EMPTY_DICT + pickle.MARK, chain.from_iterable(pairs), pickle.SETITEMS)
        elif kind is tuple:
            self._items(pickle.MARK, value, pickle.TUPLE)
        elif kind is int or kind is str or kind is Global:
            self._items(b"", (value,), b"")
        elif kind is list or kind is LazyList:
            self._items(pickle.EMPTY_LIST + pickle.MARK, value if kind is list else value.items, pickle.APPENDS)
        elif kind is Persistent:
            self._items(b"", (value.id,), pickle.BINPERSID)
        elif kind is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is bool or value is None:
            self.out += {True: pickle.NEWTRUE, False: pickle.NEWFALSE, None: pickle.NONE}[value]
        else:
            raise TypeError(f"cannot pickle a {kind.__name__}")

    def _items(self, opening: bytes, items: Iterable[Any], closing: bytes) -> None:
        out, references = self.out, self._references
        out += opening
        for item in items:
            if (kind := type(item)) is int:
                out += _integer(item)
            elif kind is str or kind is Global:
                out += references.get(item) or self._first_use(item)
            else:
                self.emit(item)
        out += closing

    def _first_use(self, value: str | Global) -> bytes:
        """It is also put into the memo, from which every later use takes it."""
        if isinstance(value, Global):
            spelled = pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:
            spelled = pickle.BINUNICODE + struct.pack("<I", len(text := value.encode())) + text
        slot = struct.pack("<I", len(self._references))
        self._references[value] = pickle.LONG_BINGET + slot
        return spelled + pickle.LONG_BINPUT + slot


@lru_cache(maxsize=1024)
def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes((value,))
    length = value.bit_length() // 8 + 1
    return pickle.LONG1 + bytes((length,)) + value.to_bytes(length, "little", signed=True)

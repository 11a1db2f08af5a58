"""Writes a pickle that names classes which are not imported. `pickle` itself insists on importing them."""

import pickle
import struct
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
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


def dumps(value: Any) -> bytes:
    """Pickle a value. Uses only the opcodes of protocol 2 that torch's weights-only loader accepts."""
    emitter = _Emitter()
    emitter.emit(value)
    return pickle.PROTO + b"\x02" + bytes(emitter.out) + pickle.STOP


class _Emitter:
    def __init__(self) -> None:
        self.out = bytearray()
        self._references: dict[str | Global, bytes] = {}

    def emit(self, value: Any) -> None:
        kind = type(value)
        if kind is int:
            self._integer(value)
        elif kind is str or kind is Global:
            self._shared(value)
        elif kind is tuple:
            self._items(pickle.MARK, value, pickle.TUPLE)
        elif kind is Call:
            self._items(b"", (value.function, value.args), pickle.REDUCE)
        elif kind is Instance:
            self._items(b"", (value.cls,), pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            if value.state is not None:
                self._items(b"", (value.state,), pickle.BUILD)
        elif kind is dict:
            pairs = [item for pair in value.items() for item in pair]
            self._items(pickle.EMPTY_DICT + pickle.MARK, pairs, pickle.SETITEMS)
        elif kind is list:
            self._items(pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS)
        elif kind is Persistent:
            self._items(b"", (value.id,), pickle.BINPERSID)
        elif kind is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is bool or value is None:
            self.out += {True: pickle.NEWTRUE, False: pickle.NEWFALSE, None: pickle.NONE}[value]
        else:
            raise TypeError(f"cannot pickle a {kind.__name__}")

    def _items(self, opening: bytes, items: Any, closing: bytes) -> None:
        self.out += opening
        for item in items:
            self.emit(item)
        self.out += closing

    def _integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes((value,))
        else:
            length = value.bit_length() // 8 + 1
            self.out += pickle.LONG1 + bytes((length,)) + value.to_bytes(length, "little", signed=True)

    def _shared(self, value: str | Global) -> None:
        if reference := self._references.get(value):
            self.out += reference
            return
        if isinstance(value, Global):
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:
            text = value.encode()
            self.out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        slot = struct.pack("<I", len(self._references))
        self.out += pickle.LONG_BINPUT + slot
        self._references[value] = pickle.LONG_BINGET + slot

"""Runs a pickle's opcodes, in time and memory that follow its size.

`pickle` cannot be held to that: nine bytes make it allocate gigabytes, and a deeply nested key crashes it.
Malformed input raises whatever Python raises for it.
"""

import codecs
import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

from mcore_bridge.formats.files import require_modest

MAX_OPEN_MARKS = 1000
MAX_SETS = 1 << 16  # An empty one takes 200 times the memory of its opcode.
_MAX_KEY_ITEMS, _MAX_ARGUMENTS = 64, 256

_U16, _U32, _I32, _F64 = (struct.Struct(code).unpack_from for code in ("<H", "<I", "<i", ">d"))
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _integer(raw: bytes) -> int:
    if len(raw) > 1024:  # Python refuses to print a longer one.
        raise ValueError("a number is too long")
    return int.from_bytes(raw, "little", signed=True)


# Values that follow their length, with the width of that length.
_COUNTED: dict[bytes, tuple[int, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE: (1, _text),
    pickle.BINUNICODE: (4, _text),
    pickle.BINUNICODE8: (8, _text),
    pickle.SHORT_BINSTRING: (1, _text),
    pickle.BINSTRING: (4, _text),
    pickle.SHORT_BINBYTES: (1, bytes),
    pickle.BINBYTES: (4, bytes),
    pickle.BINBYTES8: (8, bytes),
    pickle.BYTEARRAY8: (8, bytes),
    pickle.LONG1: (1, _integer),
    pickle.LONG4: (4, _integer),
}
# Values that run to the end of a line.
_WRITTEN_OUT: dict[bytes, Callable[[bytes], Any]] = {
    pickle.INT: lambda line: bool(int(line)) if line in (b"00", b"01") else int(line),
    pickle.LONG: lambda line: int(line.removesuffix(b"L")),
    pickle.FLOAT: float,
    pickle.UNICODE: lambda line: line.decode("raw-unicode-escape"),
    pickle.STRING: lambda line: _text(codecs.escape_decode(line[1:-1])[0]),
}


def run(data: bytes, find_class: Callable[[str, str], Any], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Evaluate a pickle.

    Calls only what `find_class` returns. Every object that takes a state needs a `__setstate__`.
    """
    machine = _Machine(data, find_class, persistent_load)
    value = machine.run()
    machine.handed_over.append(value)
    require_modest(machine.handed_over, (1 << 20) + 2 * len(data))
    return value


class _Machine:
    def __init__(
        self, data: bytes, find_class: Callable[[str, str], Any], persistent_load: Callable[[Any], Any] | None
    ) -> None:
        self._data, self._stream = data, io.BytesIO(data)
        self._find_class, self._persistent_load = find_class, persistent_load
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._sets = 0
        self.handed_over: list[Any] = []  # the arguments and states of all objects

    def run(self) -> Any:
        """The common opcodes, the most frequent first. An index has millions, so they are numbers and make no call."""
        data, stack, marks, memo, at = self._data, self._stack, self._marks, self._memo, 0
        push, pop, hand_over = stack.append, stack.pop, self.handed_over.append
        while True:
            code = data[at]
            at += 1
            if code == 0x6A:  # LONG_BINGET
                push(memo[_U32(data, at)[0]])
                at += 4
            elif code == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == 0x68:  # BINGET
                push(memo[data[at]])
                at += 1
            elif code == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif code == 0x28:  # MARK
                marks.append(len(stack))
                if len(marks) > MAX_OPEN_MARKS:
                    raise ValueError(f"it is nested past the limit of {MAX_OPEN_MARKS:,} levels")
            elif code == 0x29:  # EMPTY_TUPLE
                push(())
            elif code == 0x81 or code == 0x52:  # NEWOBJ, REDUCE
                args = pop()
                stack[-1] = self._call(stack[-1], args) if args else stack[-1]()
            elif code == 0x7D:  # EMPTY_DICT
                push({})
            elif code == 0x75:  # SETITEMS
                start = marks.pop()
                table = stack[start - 1]
                for index in range(start, len(stack), 2):
                    key = stack[index]
                    table[key if type(key) is str else _as_key(key)] = stack[index + 1]
                del stack[start:]
            elif code == 0x62:  # BUILD
                state = pop()
                hand_over(state)
                stack[-1].__setstate__(state)
            elif code == 0x74:  # TUPLE
                start = marks.pop()
                stack[start:] = (tuple(stack[start:]),)
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif code == 0x4D:  # BININT2
                push(_U16(data, at)[0])
                at += 2
            elif code == 0x4A:  # BININT
                push(_I32(data, at)[0])
                at += 4
            elif code == 0x8A and at + data[at] < len(data):  # LONG1
                at += 1 + (length := data[at])
                push(int.from_bytes(data[at - length : at], "little", signed=True))
            elif code == 0x58 and (end := at + 4 + _U32(data, at)[0]) <= len(data):  # BINUNICODE
                push(data[at + 4 : end].decode("utf-8", "surrogatepass"))
                at = end
            elif code == 0x72:  # LONG_BINPUT
                memo[_U32(data, at)[0]] = stack[-1]
                at += 4
            elif code == 0x71:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == 0x2E:  # STOP
                return pop()
            else:
                at = self._run_other(data[at - 1 : at], at)

    def _run_other(self, code: bytes, at: int) -> int:
        """Returns where the next opcode is."""
        data, stack = self._data, self._stack
        if code in _COUNTED:
            width, decode = _COUNTED[code]
            end = at + width + int.from_bytes(data[at : at + width], "little")
            if end > len(data):
                raise ValueError("it is cut short")
            stack.append(decode(data[at + width : end]))
            return end
        stream = self._stream
        stream.seek(at)
        match code:
            case pickle.TUPLE2 | pickle.TUPLE3:
                last, before = stack.pop(), stack.pop()
                stack.append((before, last) if code == pickle.TUPLE2 else (stack.pop(), before, last))
            case pickle.EMPTY_LIST:
                stack.append([])
            case pickle.APPEND | pickle.APPENDS:
                items = [stack.pop()] if code == pickle.APPEND else self._marked()
                stack[-1].extend(items)
            case pickle.SETITEM:
                value, key = stack.pop(), _as_key(stack.pop())
                stack[-1][key] = value
            case pickle.BINFLOAT:
                stack.append(_F64(stream.read(8))[0])
            case pickle.BINPERSID if self._persistent_load:
                require_modest([stack[-1]], _MAX_KEY_ITEMS)
                stack[-1] = self._persistent_load(stack[-1])
            case pickle.PROTO | pickle.FRAME:
                stream.read(1 if code == pickle.PROTO else 8)
            case pickle.GLOBAL:
                stack.append(self._find_class(self._line().decode(), self._line().decode()))
            case pickle.STACK_GLOBAL:
                name, module = stack.pop(), stack.pop()
                if type(name) is not str or type(module) is not str:
                    raise ValueError("a class is not named by text")
                stack.append(self._find_class(module, name))
            case pickle.INST:
                stack.append(self._call(self._find_class(self._line().decode(), self._line().decode()), self._marked()))
            case pickle.OBJ:
                function, *args = self._marked()
                stack.append(self._call(function, args))
            case pickle.NEWOBJ_EX:
                _, args = stack.pop(), stack.pop()
                stack[-1] = self._call(stack[-1], args)
            case pickle.EMPTY_SET | pickle.FROZENSET:
                self._sets += 1
                if self._sets > MAX_SETS:
                    raise ValueError(f"it is past the limit of {MAX_SETS:,} sets")
                stack.append(set() if code == pickle.EMPTY_SET else frozenset(map(_as_key, self._marked())))
            case pickle.ADDITEMS:
                for item in self._marked():
                    stack[-1].add(_as_key(item))
            case pickle.LIST:
                stack.append(self._marked())
            case pickle.DICT:
                items = self._marked()
                stack.append(dict(zip(map(_as_key, items[::2]), items[1::2], strict=True)))
            case pickle.PUT:
                self._memo[_as_key(int(self._line()))] = stack[-1]
            case pickle.GET:
                stack.append(self._memo[int(self._line())])
            case pickle.DUP:
                stack.append(stack[-1])
            case pickle.POP if not self._marks or self._marks[-1] < len(stack):
                stack.pop()
            case pickle.POP | pickle.POP_MARK:
                self._marked()
            case _ if code in _WRITTEN_OUT:
                stack.append(_WRITTEN_OUT[code](self._line()))
            case _:
                raise ValueError(f"unexpected opcode {code!r} at byte {at - 1:,}")
        return stream.tell()

    def _line(self) -> bytes:
        return self._stream.readline().removesuffix(b"\n")

    def _marked(self) -> list[Any]:
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _call(self, function: Any, args: Any) -> Any:
        if len(args) > _MAX_ARGUMENTS:  # Each call copies them.
            raise ValueError(f"a call has {len(args):,} arguments")
        self.handed_over.append(args)
        return function(*args)


def _as_key(value: Any) -> Any:
    """The value, if it is safe as a dict's key.

    Hashing a tuple recurses without any limit, and huge numbers can be made to collide.
    """
    if isinstance(value, tuple | frozenset):
        require_modest([value], _MAX_KEY_ITEMS)
    elif type(value) is int and value.bit_length() > 64:
        raise ValueError("a key is too large")
    return value

"""The two protobuf wire types that MindSpore's files use. Malformed input raises ValueError.

The protobuf library can only parse a whole message into memory, and a `.ckpt` is one message of any size.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

_VARINT, _LENGTH = 0, 2
_MAX_VARINT_BYTES = 10
_MAX_NAME_BYTES = 4096
_MAX_NUMBERS = 32


class Bytes(Protocol):
    def __getitem__(self, span: slice, /) -> bytes: ...


# A number, or where in the data the field's bytes lie.
Value = int | range


def fields(data: Bytes, message: Value, known: Collection[int]) -> Iterator[tuple[int, Value]]:
    """Each field's number and value. An unknown field is refused, since it might change what the others mean."""
    span = span_of(message)
    position = span.start
    while position < span.stop:
        key, position = _varint(data, position, span.stop)
        number, kind = key >> 3, key & 7
        if number not in known or kind not in (_VARINT, _LENGTH):
            raise ValueError(f"unexpected field {number} before byte {position:,}")
        value, position = _varint(data, position, span.stop)
        if kind == _VARINT:
            yield number, value
        elif 0 <= value <= span.stop - position:
            yield number, range(position, position + value)
            position += value
        else:
            raise ValueError(f"the field at byte {position:,} is cut short")


def record(
    data: Bytes, message: Value, once: Collection[int], repeated: Collection[int] = ()
) -> dict[int, list[Value]]:
    """A small message's values, by field number."""
    found: dict[int, list[Value]] = {number: [] for number in (*once, *repeated)}
    for number, value in fields(data, message, found):
        if len(found[number]) == (1 if number in once else _MAX_NUMBERS):
            raise ValueError(f"field {number} is repeated too often")
        found[number].append(value)
    return found


def only(values: list[Value]) -> Value:
    if not values:
        raise ValueError("a required field is missing")
    return values[0]


def span_of(value: Value) -> range:
    if isinstance(value, int):
        raise ValueError("a number stands where bytes should")
    return value


def number_of(values: list[Value]) -> int:
    value = values[0] if values else 0
    if not isinstance(value, int):
        raise ValueError("bytes stand where a number should")
    return value


def name_of(data: Bytes, value: Value) -> str:
    span = span_of(value)
    if len(span) > _MAX_NAME_BYTES:
        raise ValueError(f"a name of {len(span):,} bytes")
    return data[span.start : span.stop].decode()


def numbers_of(data: Bytes, values: Iterable[Value]) -> tuple[int, ...]:
    """A repeated integer field, packed or not."""
    numbers = []
    for value in values:
        if isinstance(value, int):
            numbers.append(value)
            continue
        position = value.start
        while position < value.stop and len(numbers) <= _MAX_NUMBERS:
            number, position = _varint(data, position, value.stop)
            numbers.append(number)
    if len(numbers) > _MAX_NUMBERS:
        raise ValueError("too many dimensions")
    return tuple(numbers)


def _varint(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """Reads a varint. Returns it as a signed 64-bit number, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : min(position + _MAX_VARINT_BYTES, stop)]):
        value |= (byte & 0x7F) << 7 * index
        if value >> 64:
            break
        if byte < 0x80:
            return value - (value >> 63 << 64), position + index + 1
    raise ValueError(f"the number at byte {position:,} is cut short or too long")


def encode(number: int, *values: int | bytes) -> bytes:
    """One field for each value."""
    return b"".join(
        _encode_varint(number << 3 | _VARINT) + _encode_varint(value)
        if isinstance(value, int)
        else _encode_varint(number << 3 | _LENGTH) + _encode_varint(len(value)) + value
        for value in values
    )


def _encode_varint(value: int) -> bytes:
    value %= 1 << 64
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

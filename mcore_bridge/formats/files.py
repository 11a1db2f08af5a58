"""Small files, and the errors that any file can have."""

import errno
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from mcore_bridge.errors import BridgeError, StorageError
from mcore_bridge.formats import ledger
from mcore_bridge.storage.bucket_path import in_bucket

MAX_JSON_BYTES = 100_000_000  # safetensors' own limit for a header
MAX_JSON_VALUES = 4_000_000
_CONTAINERS = (tuple, dict, list, set, frozenset)
MAX_DEPTH = 64
COPY_AGAIN = "Copy or download it again."
DIFFERENT_SAVES = "The files are of different saves; copy the folder again."


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_small(path), str(path))


def read_small(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    """All of a file of settings."""
    require_file(path)
    if path.stat().st_size > limit:
        raise BridgeError(f"{path} is larger than {limit:,} bytes, the limit for such a file.")
    refuse_lfs_pointer(path)
    content = path.read_bytes()
    ledger.enter_content(path, content)
    return content


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte order mark, as `json.loads` does."""
    return data.decode(json.detect_encoding(data), errors)


def read_pointer(path: Path) -> str:
    """The line in a file that names a run's last save."""
    with path.open("rb") as file:
        return decode_text(file.read(4096), "replace").strip()


def parse_json(data: bytes, origin: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            for key, value in pairs:
                if table[key] is not value and table[key] != value:
                    raise ValueError(f"{key!r} is given twice, with different values")
        return table

    # Counted first, since a parsed value takes some thirty times the memory of its text.
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise BridgeError(f"{origin} is past the limit of {MAX_JSON_VALUES:,} JSON values. Mend or replace it.")
    try:
        value = json.loads(decode_text(data), object_pairs_hook=unique)
        require_modest([value], MAX_JSON_VALUES)
    except RecursionError:
        raise BridgeError(f"{origin} is nested past the limit of {MAX_DEPTH} levels. Mend or replace it.") from None
    except ValueError as error:
        found = ""
        if isinstance(error, json.JSONDecodeError):
            found = f", at {rest!r}" if (rest := error.doc[error.pos : error.pos + 20]) else ", where the text ends"
        raise BridgeError(f"{origin} is not valid JSON ({error}{found}). Mend or replace it.") from None
    if not isinstance(value, dict):
        raise BridgeError(f"{origin} must hold a JSON object, not {type(value).__name__}.")
    return value


def require_modest(values: Sequence[Any], max_items: int) -> None:
    """Refuse values too deep or too many to hash, compare or print.

    A container counts each time that it is referred to.
    """
    left = max_items
    for _ in range(MAX_DEPTH + 1):
        containers = [v for v in values if type(v) is not str and type(v) is not int and isinstance(v, _CONTAINERS)]
        if not containers:
            return
        left -= sum(map(len, containers))
        if left < 0:
            raise ValueError(f"it unfolds past the limit of {max_items:,} items")
        values = list(
            chain.from_iterable([items.values() if isinstance(items, dict) else items for items in containers])
        )
    raise ValueError(f"it is nested past the limit of {MAX_DEPTH} levels")


def is_plain_utf8(path: Path) -> bool:
    """Whether a file is UTF-8 without a byte order mark.

    transformers reads no other JSON, not even with a byte order mark.
    """
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def require_file(path: Path) -> None:
    if not path.is_file():
        cause = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        raise BridgeError(f"{path} {cause}. {COPY_AGAIN}")


def size_of(path: Path) -> int:
    """Each reader of weights asks this first, which enters the file in the job's ledger."""
    require_file(path)
    ledger.enter_weights(path)
    return path.stat().st_size


def require_size(path: Path, needed: int) -> None:
    if (size := size_of(path)) < needed:
        refuse_lfs_pointer(path)
        raise BridgeError(f"{path} is truncated: it has {size:,} of {needed:,} bytes. {COPY_AGAIN}")


def refuse_lfs_pointer(path: Path) -> None:
    signature = b"version https://git-lfs"
    with path.open("rb") as file:
        if file.read(len(signature)) == signature:
            raise BridgeError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def inside(folder: Path, name: object, named_by: Path) -> Path:
    """A file that an index names. Links may lead anywhere, as the hub's cache needs; names may not."""
    text = name if isinstance(name, str) else ""
    if not text.isprintable() or not text or os.path.isabs(text) or ".." in PurePosixPath(text).parts:
        raise BridgeError(f"{named_by} names {name!r}, which is not a file inside {folder}. Mend or replace it.")
    return folder / text


@contextmanager
def parsing(origin: object, kind: str) -> Iterator[None]:
    """Turn whatever a malformed structure makes Python raise into an error that names the file."""
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:
        for failure in (error, error.__context__):  # zipfile blames the file for any OSError.
            if isinstance(failure, StorageError):
                raise failure from None
        # A failing disk or network says nothing about the file. EINVAL comes from an impossible offset.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            error.filename = error.filename or str(origin)
            raise
        cause = f"{type(error).__name__}: {error}"[:200]
        raise BridgeError(f"{origin} is not a valid {kind} ({cause}). {COPY_AGAIN}") from error


def checked_shape(values: Any) -> tuple[int, ...]:
    shape = tuple(values)
    if len(shape) > 32 or not all(type(size) is int and 0 <= size < 1 << 62 for size in shape):
        raise ValueError("impossible tensor dimensions")
    return shape


def folder_of(path: Path) -> Path:
    """The folder of a checkpoint, which may be named by that folder or by a file in it."""
    return path if path.is_dir() else path.parent


def is_same_file(one: Path, other: Path) -> bool:
    """Of two paths that exist."""
    return one == other if in_bucket(one) or in_bucket(other) else one.samefile(other)

"""The files that a job has read, each as it was when first read, so that one output comes from one state of them."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from zlib_ng.zlib_ng import crc32

from mcore_bridge.errors import BridgeError, source_changed
from mcore_bridge.storage.bucket_path import View, afresh
from mcore_bridge.storage.reading import reading_files
from mcore_bridge.storage.remote import Remote

Name = TypeVar("Name")
Parsed = TypeVar("Parsed")
_SAMPLE_BYTES, _READ_BYTES = 4096, 1 << 20
_HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{40}|[0-9a-f]{64})")


class Stamp(NamedTuple):
    """Identifies one state of a file, also on another node or in a later run."""

    size: int
    crc: int
    version: int | str | None = None  # None if the CRC is of all the file, which then needs no other proof

    @classmethod
    def of_content(cls, path: Path) -> "Stamp":
        size = crc = 0
        with path.open("rb") as file:
            while block := file.read(_READ_BYTES):
                size, crc = size + len(block), crc32(block, crc)
        return cls(size, crc)

    @classmethod
    def of_weights(cls, path: Path) -> "Stamp":
        """The stamp of a file of weights.

        Without reading them all. The samples tell saves apart where an archive or an image gave them one time.
        """
        if isinstance(path, Remote):
            return cls(path.stat().st_size, 0, path.version)
        with path.open("rb", buffering=0) as file:
            status, crc = os.fstat(file.fileno()), 0
            for offset in (0, status.st_size // 2, max(status.st_size - _SAMPLE_BYTES, 0)):
                crc = crc32(os.pread(file.fileno(), _SAMPLE_BYTES, offset), crc)
        # The hub's cache names a file after its hash, while its time is that of each node's download.
        blob = _HUB_BLOB.fullmatch(os.readlink(path)) if path.is_symlink() else None
        return cls(status.st_size, crc, blob[1] if blob else status.st_mtime_ns)

    def holds_for(self, path: Path, views: dict[str, View] | None = None) -> bool:
        """Whether the file is still as it was. `views` lets several such questions share the listings of buckets."""
        try:
            return self == (self.of_content if self.version is None else self.of_weights)(afresh(path, views))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False


class Ledger:
    """Every reader in `formats` enters a file here before it believes any of it, so none can be forgotten.

    A tracker is not entered. It only chooses the files, and may move on while they are read.
    """

    def __init__(self, stamps: Mapping[Path, Stamp] | None = None) -> None:
        self.stamps = dict(stamps or {})
        self._parsed: dict[tuple[object, object], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"stamps": self.stamps, "_parsed": {}}

    @classmethod
    def current_or_new(cls) -> "Ledger":
        return _current.get() or cls()

    def handed_on(self, binding: Collection[Path]) -> "Ledger":
        """A ledger for one job, which may start long after this one was begun.

        If a file has changed meanwhile, the job reads all anew, but for the `binding` ones.
        """
        is_fresh = not self._changed()
        ledger = Ledger({path: stamp for path, stamp in self.stamps.items() if is_fresh or path in binding})
        ledger._parsed = self._parsed if is_fresh else {}
        self.forget_parsed()
        return ledger

    def forget_parsed(self) -> None:
        self._parsed = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def require_unchanged(self) -> None:
        if changed := self._changed():
            raise source_changed(changed)

    def _changed(self) -> list[Path]:
        views: dict[str, View] = {}
        return [path for path, stamp in self.stamps.items() if not stamp.holds_for(path, views)]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The time in which a job reads these files. They are kept open, and fetched ahead if they are far.

        A changed file is reported in the place of the error that it caused, which would call a sound file damaged.
        """
        try:
            with reading_files(self.stamps):
                yield
        except (BridgeError, FileNotFoundError) as error:
            try:
                self.require_unchanged()
            except BridgeError as changed:
                raise changed from error
            raise


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def parsed_once(parse: Callable[[Name], Parsed]) -> Callable[[Name], Parsed]:
    """Make a reader remember its result.

    Within one ledger, each path is parsed once. An index can take seconds, and several steps look at it.
    """

    @wraps(parse)
    def remembered(path: Name) -> Parsed:
        ledger = _current.get()
        if ledger is None:
            return parse(path)
        if (parse, path) not in ledger._parsed:
            ledger._parsed[parse, path] = parse(path)
        return ledger._parsed[parse, path]

    return remembered


def enter_weights(path: Path) -> None:
    if (ledger := _current.get()) and path not in ledger.stamps:
        ledger.stamps[path] = Stamp.of_weights(path)


def enter_content(path: Path, content: bytes | None = None) -> None:
    """Record a small file by its content.

    For a small file, which may be saved again with the same content. `content` is what was just read of it.
    """
    if ledger := _current.get():
        stamp = Stamp.of_content(path) if content is None else Stamp(len(content), crc32(content))
        if ledger.stamps.setdefault(path, stamp) != stamp:
            raise source_changed([path])

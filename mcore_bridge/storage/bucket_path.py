"""A place in a bucket, with the half of `pathlib.Path` that reads. So no format knows where its bytes are."""

import errno
import io
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from functools import total_ordering
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple, cast

from mcore_bridge.errors import BridgeError, source_changed
from mcore_bridge.storage.bucket import Bucket, Listing, NotAsExpected, Stored
from mcore_bridge.storage.remote import Remote, open_remote

Parts = tuple[str, ...]
_NOTHING = Listing({}, set(), False)


class View:
    """A bucket as it was when each part of it was first looked at.

    One listing answers all questions about a folder, and fixes the versions that are read. A folder above the named
    one is listed only if a name in it is asked for, since it may be huge, or closed to this user.
    """

    def __init__(self, bucket_url: str) -> None:
        self.bucket = Bucket(bucket_url)
        self.entered: set[Parts] = set()
        self._listings: dict[Parts, Listing] = {}
        self._heads: dict[Parts, Stored | None] = {}

    def listing(self, folder: Parts) -> Listing:
        if folder not in self._listings:
            is_absent = any(
                folder[depth] not in known.folders
                for depth in range(len(folder))
                if (known := self._listings.get(folder[:depth]))
            )
            self._listings.setdefault(folder, _NOTHING if is_absent else self.bucket.listing("/".join(folder)))
        return self._listings[folder]

    def _around(self, parts: Parts) -> Listing | None:
        """The listing that has this name, if it is worth having."""
        if not parts or not (parts[:-1] in self.entered or parts[:-1] in self._listings):
            return None
        if len(parts) > 1 and parts[:-1] not in self._listings:
            self._around(parts[:-1])  # It may tell that there is no such folder.
        return self.listing(parts[:-1])

    def is_folder(self, parts: Parts) -> bool:
        if any(known.exists and below[: len(parts)] == parts for below, known in list(self._listings.items())):
            return True
        around = self._around(parts)
        return parts[-1] in around.folders if around else self.listing(parts).exists

    def file(self, parts: Parts) -> Stored | None:
        if parts in self._heads:
            return self._heads[parts]
        if around := self._around(parts):
            return around.files.get(parts[-1])
        return self._heads.setdefault(parts, None if self.is_folder(parts) else self.bucket.head("/".join(parts)))

    def keep_only(self, folder: Parts, names: Collection[str]) -> None:
        """Hide all in `folder` but these files."""
        kept = {(*folder, *name.split("/")) for name in names}
        for home in sorted({parts[:depth] for parts in kept for depth in range(len(folder), len(parts))}):
            found = self.listing(home)
            inner = {parts[len(home)] for parts in kept if parts[: len(home)] == home}
            files = {name: file for name, file in found.files.items() if name in inner}
            self._listings[home] = Listing(files, found.folders & inner, found.exists)


class Status(NamedTuple):
    st_size: int
    st_mtime: float


@total_ordering
class BucketPath(Remote):
    """It has no `__fspath__`, so what would take it for a place on this machine fails at once."""

    __slots__ = ("_parts", "_url", "view")

    def __init__(self, view: View, parts: Parts) -> None:
        self.view, self._parts, self._url = view, parts, "/".join((view.bucket.url, *parts))

    def __str__(self) -> str:
        return self._url

    def __repr__(self) -> str:
        return f"BucketPath({self._url!r})"

    def __hash__(self) -> int:
        return hash(self._url)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and self._url == other._url

    def __lt__(self, other: "BucketPath | PurePath") -> bool:
        return self.parts < other.parts

    def __truediv__(self, name: str | PurePath) -> "BucketPath":
        parts = (*self._parts, *PurePosixPath(name).parts)
        self.view.entered.update(parts[:depth] for depth in range(len(self._parts), len(parts)))
        return BucketPath(self.view, parts)

    @property
    def key(self) -> str:
        return "/".join(self._parts)

    @property
    def parts(self) -> Parts:
        return (self.view.bucket.url, *self._parts)

    @property
    def name(self) -> str:
        return self._parts[-1] if self._parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.view, self._parts[:-1])

    @property
    def parents(self) -> list["BucketPath"]:
        return [BucketPath(self.view, self._parts[:depth]) for depth in reversed(range(len(self._parts)))]

    def with_name(self, name: str) -> "BucketPath":
        return BucketPath(self.view, (*self._parts[:-1], name))

    def relative_to(self, folder: "BucketPath | PurePath") -> PurePosixPath:
        if not self.is_relative_to(folder):
            raise ValueError(f"{self} is not in {folder}")
        return PurePosixPath(*self.parts[len(folder.parts) :])

    def is_relative_to(self, folder: "BucketPath | PurePath") -> bool:
        return isinstance(folder, BucketPath) and self.parts[: len(folder.parts)] == folder.parts

    def match(self, pattern: str) -> bool:
        return PurePosixPath("/", *self._parts).match(pattern)

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    def is_absolute(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def is_dir(self) -> bool:
        return self.view.is_folder(self._parts)

    def is_file(self) -> bool:
        return self.view.file(self._parts) is not None

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def stat(self) -> Status:
        return Status(0, 0.0) if not self.is_file() and self.is_dir() else Status(*self._stored()[:3:2])

    lstat = stat

    def iterdir(self) -> Iterator["BucketPath"]:
        listing = self.view.listing(self._parts)
        return (self / name for name in sorted({*listing.files, *listing.folders}))

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        first, slash, rest = pattern.partition("/")
        for path in (path for path in self.iterdir() if fnmatchcase(path.name, first)):
            if not slash or path.is_dir():
                yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: str) -> Iterator["BucketPath"]:
        yield from self.glob(pattern)
        for folder in self.glob("*/"):
            yield from folder.rglob(pattern)

    def open(self, mode: str, buffering: int = -1) -> io.BufferedReader:
        assert mode == "rb", "only a sink writes to a bucket"
        self._stored()
        return open_remote(self)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    @property
    def version(self) -> str:
        return self._stored().etag.strip('"')

    def fetch_into(self, start: int, buffer: memoryview) -> None:
        try:
            self.view.bucket.read_into(self.key, self._stored().etag, start, buffer)
        except NotAsExpected:
            raise source_changed([self]) from None

    def only(self, names: Collection[str]) -> None:
        """From now on this folder, in this view, holds nothing but these files."""
        self.view.keep_only(self._parts, names)

    def _stored(self) -> Stored:
        if (stored := self.view.file(self._parts)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", self._url)
        if not stored.etag:
            raise BridgeError(f"{self} has no ETag, so a change of it would go unnoticed. Copy it to a disk.")
        return stored


def afresh(path: Path, views: dict[str, View] | None = None) -> Path:
    """The same place as it is now. Paths that are given the same `views` share their listings."""
    if not isinstance(path, BucketPath):
        return path
    url = path.view.bucket.url
    view = View(url) if views is None else views.setdefault(url, View(url))
    view.entered |= path.view.entered if views is not None else set()
    return cast(Path, BucketPath(view, path._parts))


def in_bucket(path: Any) -> BucketPath | None:
    return path if isinstance(path, BucketPath) else None

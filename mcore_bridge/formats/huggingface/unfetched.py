"""A hub model whose weights stay on the hub, for jobs that only look: their headers are read by ranges."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from stat import S_IFDIR, S_IFREG
from typing import Any

from mcore_bridge.errors import Unreachable, first_line
from mcore_bridge.formats.huggingface import cache
from mcore_bridge.formats.huggingface.assets import matches
from mcore_bridge.mapping.store import copies_are_trusted
from mcore_bridge.storage.clouds import without_secrets
from mcore_bridge.storage.remote import Remote, open_remote

UNFETCHED_NOTE = "The weights were not downloaded, so no copy of a tied weight was compared with it."
# The size and the snapshot of each file that a download would have brought. None if the job downloads.
_announced: ContextVar[dict[Path, tuple[int, Path]] | None] = ContextVar("announced", default=None)


@contextmanager
def without_downloads(wanted: bool = True) -> Iterator[dict[Path, Any]]:
    """Within the block no weights are downloaded. Gives the files that are missing from the cache for it."""
    announced: dict[Path, tuple[int, Path]] = {}
    tokens = _announced.set(announced if wanted else None), copies_are_trusted.set(False)
    try:
        yield announced
    finally:
        for token in tokens:
            token.var.reset(token)  # type: ignore[arg-type]


def as_announced(snapshot: Path) -> Path:
    """The snapshot, with the files that were announced in it as if they were there."""
    return HubPath(snapshot) if any(own == snapshot for _, own in (_announced.get() or {}).values()) else snapshot


def announce(snapshot: Path, patterns: Sequence[str]) -> bool:
    """Take note of the files that match, in the place of their download. False if the job downloads."""
    if (announced := _announced.get()) is None:
        return False
    snapshot = Path(snapshot)
    for name, size in _sizes_in(snapshot).items():
        if any(fnmatchcase(name, pattern) for pattern in patterns) and not (snapshot / name).exists():
            announced[snapshot / name] = size, snapshot
            copies_are_trusted.set(True)
    return True


def _sizes_in(snapshot: Path) -> dict[str, int]:
    if (published := cache.published_files(snapshot)) is not None:
        return {name: entry.get("size") or 0 for name, entry in published.items()}
    from huggingface_hub import HfApi

    try:
        listed = HfApi().list_repo_tree(cache.repository_of(snapshot), recursive=True, revision=snapshot.name)
        return {entry.path: entry.size for entry in listed if hasattr(entry, "size")}
    except Exception:  # Offline, the cache is all that there is. What it lacks is missed later, by name.
        return {}


class HubPath(PosixPath, Remote):
    """A path in the hub's cache, where a file that was announced reads as if it had been downloaded."""

    __slots__ = ()

    def _announced_here(self) -> dict[str, int]:
        """The files at or below this path, by their names relative to it."""
        found = (_announced.get() or {}).items()
        return {file.relative_to(self).as_posix(): size for file, (size, _) in found if file.is_relative_to(self)}

    @property
    def _entry(self) -> tuple[int, Path] | None:
        return (_announced.get() or {}).get(Path(self))

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if entry := self._entry:
            return os.stat_result((S_IFREG, hash(self), 0, 1, 0, 0, entry[0], 0, 0, 0))
        if not os.path.lexists(self) and self._announced_here():
            return os.stat_result((S_IFDIR, hash(self), 0, 1, 0, 0, 0, 0, 0, 0))
        return os.stat(self, follow_symlinks=follow_symlinks)

    def exists(self, **_: Any) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self, **_: Any) -> bool:
        return self._entry is not None or os.path.isfile(self)

    def is_dir(self, **_: Any) -> bool:
        return self._entry is None and (os.path.isdir(self) or bool(self._announced_here()))

    def iterdir(self) -> Any:
        there = os.listdir(self) if os.path.isdir(self) else ()
        return (self / name for name in sorted({*there, *(name.partition("/")[0] for name in self._announced_here())}))

    def glob(self, pattern: Any, **_: Any) -> Any:
        names = {own.as_posix() for name in self._announced_here() for own in (Path(name), *Path(name).parents[:-1])}
        paths = (self / name for name in names if matches(name, [pattern.rstrip("/")]))
        coming = (path for path in paths if path.is_dir() or not pattern.endswith("/"))
        return iter(sorted({*map(HubPath, Path(self).glob(pattern)), *coming}))

    def open(self, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        return open_remote(self) if self._entry else io.open(self, mode, *arguments, **options)  # noqa: UP020

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    @property
    def version(self) -> str:
        return self._entry[1].name if self._entry else str(self.stat().st_mtime_ns)

    def fetch_into(self, start: int, buffer: memoryview) -> None:
        if (entry := self._entry) is None:
            with self.open("rb") as file:
                file.seek(start)
                buffer[:] = file.read(len(buffer))
            return
        repo_id, name = cache.repository_of(entry[1]), self.relative_to(entry[1]).as_posix()
        try:
            buffer[:] = _range_of(repo_id, entry[1].name, name, start, start + len(buffer))
        except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
            raise Unreachable(
                f"The header of {name} could not be fetched from {repo_id} on the hub: "
                f"{without_secrets(first_line(error)).rstrip('.')}. Check the connection and your token, and try again."
            ) from None


def _range_of(repo_id: str, commit: str, name: str, start: int, stop: int) -> bytes:
    """The hub's own file system asks for a folder's listing first, which the cache has already."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    answer = http_backoff(
        "GET",
        hf_hub_url(repo_id, name, revision=commit),
        headers=headers,
        retry_on_status_codes=(429, 500, 502, 503, 504),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    hf_raise_for_status(answer)
    data = answer.content if answer.status_code == 206 else answer.content[start:stop]  # A mirror may send all.
    if len(data) != stop - start:
        raise ConnectionError("the answer was cut short")
    return bytes(data)

"""Local stand-ins for remote files, for the libraries that read only from a disk."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.reading import Extent, fetch, merged
from mcore_bridge.storage.remote import concurrently, fresh_memory, is_remote

_REQUEST_BYTES = 4 << 20


def copy_file(source: Path, target: Path) -> None:
    if not is_remote(source):
        shutil.copyfile(source, target)
        return
    with source.open("rb") as file, target.open("wb") as copy:
        shutil.copyfileobj(file, copy, _REQUEST_BYTES)


def link_or_copy(source: Path, target: Path) -> None:
    """Make a small file appear in a local folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if in_bucket(source):
        copy_file(source, target)
    else:
        target.symlink_to(source.absolute())


@contextmanager
def mirrored(links: Mapping[Path, Path], extents: Iterable[Extent] | None = None) -> Iterator[None]:
    """Make each local name in `links` lead to a file of the size of its remote one, with only these extents filled.

    A library reads it at its own offsets, so a wrong extent gives it zeros and never another tensor. The files are
    in memory where the system has such files. Without `extents` they are whole.
    """
    if extents is None:
        extents = [Extent(source, 0, source.stat().st_size) for source in links.values()]
    parts = (
        Extent(path, first, min(first + _REQUEST_BYTES, stop))
        for path, start, stop in merged(extents, _REQUEST_BYTES)
        for first in range(start, stop, _REQUEST_BYTES)
    )
    with ExitStack() as stack:
        descriptors = {}
        for link, source in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            descriptors[source] = descriptor = stack.enter_context(_empty_file(link))
            os.ftruncate(descriptor, source.stat().st_size)

        def fill(part: Extent) -> None:
            data, done = fetch(part, fresh_memory(part.size)), 0
            while done < len(data):
                done += os.pwrite(own[part.path].fileno(), data[done:], part.start + done)

        # Objects, so that a request which outlives an error cannot write to a number that was given out again.
        own = {path: stack.enter_context(open(fd, "wb", 0, closefd=False)) for path, fd in descriptors.items()}
        concurrently(fill, parts)
        yield


@contextmanager
def _empty_file(link: Path) -> Iterator[int]:
    with ExitStack() as stack:
        if hasattr(os, "memfd_create"):
            stack.callback(os.close, descriptor := os.memfd_create("mcore-bridge"))
            link.symlink_to(f"/proc/self/fd/{descriptor}")
        else:
            file = stack.enter_context(tempfile.NamedTemporaryFile())
            link.symlink_to(file.name)
            descriptor = file.fileno()
        stack.callback(link.unlink)
        yield descriptor

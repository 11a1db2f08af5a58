"""Fetches what the next reads need in a few large requests at once, where the files are far away."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from mcore_bridge.formats.chunks import ChunkStore
from mcore_bridge.formats.output import Segment, Values
from mcore_bridge.mapping.boxes import Box, volume
from mcore_bridge.mapping.store import Read, Store
from mcore_bridge.storage.reading import Extent, fetched_ahead, reads_from_afar
from mcore_bridge.transfer.threads import default_threads, run_all

Job = TypeVar("Job")

_GROUP_BYTES = 9 << 20
MOST_BYTES = 20 << 20  # that a thread fetches at once. What one read needs beyond it comes as it is asked for.
_MOST_EXTENTS = 1 << 14


def fetched_in_turn(jobs: Iterable[Job], reads_of: Callable[[Job], Iterable[Read]]) -> Iterable[Job]:
    """The same jobs. While the caller's thread has one, the bytes of its reads are in memory."""
    return _fetching(jobs, reads_of) if reads_from_afar() else jobs


def run_reads(
    jobs: Iterable[Job], reads_of: Callable[[Job], list[Read]], work: Callable[[Job], object], threads: int | None
) -> None:
    """`run_all`, for jobs that each make the given reads of one size."""
    if not reads_from_afar():
        run_all(jobs, work, threads)
        return

    def groups() -> Iterator[list[Job]]:
        group, size = [], 0
        for job in jobs:
            group.append(job)
            size += sum(volume(box) * store.tensors[name].dtype.itemsize for store, name, box in reads_of(job))
            if size >= 2 * _GROUP_BYTES:
                yield group
                group, size = [], 0
        yield group

    run_all(groups(), lambda group: [*map(work, _fetching(group, reads_of))], threads or default_threads(far=True))


def blocks_in(segment: Segment, store: Store) -> Iterator[tuple[str, Box]]:
    values = (piece for piece in segment.pieces if isinstance(piece, Values))
    return ((piece.name, box) for piece in values for box in piece.blocks(store.tensors[piece.name]))


def read_for_checksums(segment: Segment, store: Store) -> None:
    """Read a segment's values and drop them, so that the source's checksums see them."""
    for name, box in fetched_in_turn(blocks_in(segment, store), lambda block: [(store, *block)]):
        store.read(name, box)


def _fetching(jobs: Iterable[Job], reads_of: Callable[[Job], Iterable[Read]]) -> Iterator[Job]:
    group: list[Job] = []
    extents: set[Extent] = set()
    size = 0
    for job in jobs:
        own = {extent for read in reads_of(job) for extent in _extents_of(*read)}
        own = own if _size(own) <= MOST_BYTES else set()
        if group and (size + _size(own - extents) > _GROUP_BYTES or len(extents) > _MOST_EXTENTS):
            with fetched_ahead(extents):
                yield from group
            group, extents, size = [], set(), 0
        group.append(job)
        size += _size(own - extents)
        extents |= own
    with fetched_ahead(extents):
        yield from group


def _extents_of(store: Store, name: str, box: Box) -> Iterator[Extent]:
    if not all(box):
        return
    if isinstance(store, ChunkStore):
        yield from store.extents(name, box)
    for read in store.sources(name, box):
        yield from _extents_of(*read)


def _size(extents: Iterable[Extent]) -> int:
    """Of their union: interleaved rows make many extents over the same bytes."""
    total, path, end = 0, None, 0
    for extent in sorted(extents, key=lambda extent: (hash(extent.path), extent.start)):
        end = end if extent.path == path else 0
        total, path, end = total + max(extent.stop - max(extent.start, end), 0), extent.path, max(end, extent.stop)
    return total

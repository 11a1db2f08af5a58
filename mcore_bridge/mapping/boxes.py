"""Boxes: parts of a tensor, given as one `range` of indices per axis."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Generic, TypeVar

Shape = tuple[int, ...]
Box = tuple[range, ...]
Item = TypeVar("Item")


def whole(shape: Sequence[int]) -> Box:
    return _whole(tuple(shape))


@lru_cache(maxsize=256)  # Layers repeat their shapes, so a plan shares one box for each.
def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


@lru_cache(maxsize=4096)
def narrowed(box: Box, axis: int, start: int, count: int, step: int) -> Box:
    return (*box[:axis], box[axis][start::step][:count], *box[axis + 1 :])


def box_at(offsets: Sequence[int], sizes: Sequence[int]) -> Box:
    return tuple(span_at(offset, size) for offset, size in zip(offsets, sizes, strict=True))


@lru_cache(maxsize=1024)
def span_at(offset: int, size: int) -> range:
    return range(offset, offset + size)


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def starting(spans: Box, shape: Shape) -> Box:
    """The box that has these spans on its first axes, as far as they are inside the shape, and all of the others."""
    inside = (range(span.start, min(span.stop, size), span.step) for span, size in zip(spans, shape, strict=False))
    return (*inside, *whole(shape[len(spans) :]))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{r.start}:{r.stop}" + (f":{r.step}" if r.step > 1 else "") for r in box) + "]"


def intersect(a: Box, b: Box) -> Box | None:
    shared = tuple(map(_intersect_ranges, a, b))
    return shared if all(shared) else None


def _intersect_ranges(a: range, b: range) -> range:
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    if a.step == b.step == 1:
        return range(start, stop)
    step = math.lcm(a.step, b.step)
    first = next((index for index in range(start, start + step) if index in a and index in b), stop)
    return range(first, stop, step)


def positions(part: Box, box: Box) -> tuple[slice, ...]:
    """The index that picks `part` out of an array which holds `box`."""
    return tuple(map(_positions, part, box))


def _positions(part: range, outer: range) -> slice:
    first = (part.start - outer.start) // outer.step
    step = max(part.step // outer.step, 1)
    return slice(first, first + (len(part) - 1) * step + 1, step)


def split(box: Box, max_elements: int) -> Iterator[Box]:
    """Cut a box into consecutive runs of its elements, in row-major order, each a box itself."""
    size = volume(box)
    if size <= max_elements:
        if size:
            yield box
        return
    first, row = box[0], size // len(box[0])
    if row > max_elements:
        for at in range(len(first)):
            for rest in split(box[1:], max_elements):
                yield (first[at : at + 1], *rest)
    else:
        rows = max_elements // row
        for at in range(0, len(first), rows):
            yield (first[at : at + rows], *box[1:])


def flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` of a flattened tensor, as a few consecutive boxes."""
    if not shape and start < stop:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if rows := 0 if within else (stop - start) // row:
            yield (span_at(index, rows), *whole(shape[1:]))
            start += rows * row
        else:
            count = min(row - within, stop - start)
            for rest in flat_range(shape[1:], within, within + count):
                yield (span_at(index, 1), *rest)
            start += count


def _slabs(
    entries: Sequence[tuple[Box, Item]], axis: int, *extra_cuts: int
) -> tuple[list[int], list[list[tuple[Box, Item]]]]:
    """Cut `axis` wherever a box starts or ends. Returns the cuts, and the entries between each pair."""
    cuts = sorted({*extra_cuts, *(cut for box, _ in entries for cut in (box[axis].start, box[axis][-1] + 1))})
    slabs: list[list[tuple[Box, Item]]] = [[] for _ in cuts[1:]]
    for entry in entries:
        span = entry[0][axis]
        for slab in range(bisect_left(cuts, span.start), bisect_right(cuts, span[-1])):
            slabs[slab].append(entry)
    return cuts, slabs


def find_tiling_fault(boxes: Sequence[Box], shape: Shape) -> tuple[Box, int] | None:
    """A part of a tensor that does not lie in exactly one box, and in how many it does lie.

    The boxes must be inside the tensor. The time is near linear for grid-like cuts.
    """
    if 0 in shape or (len(boxes) == 1 and boxes[0] == whole(shape)):
        return None
    return _find_fault([(box, None) for box in boxes if all(box)], shape, ())


def _as_grid(
    entries: Sequence[tuple[Box, Item]], axis: int, size: int
) -> list[tuple[range, list[tuple[Box, Item]]]] | None:
    """The usual case, which needs no cutting: along `axis`, the boxes' distinct ranges lie end to end."""
    cells: dict[range, list[tuple[Box, Item]]] = {}
    for entry in entries:
        cells.setdefault(entry[0][axis], []).append(entry)
    end, spans = 0, sorted(cells, key=attrgetter("start"))
    for span in spans:
        if span.start != end or span.step != 1:
            return None
        end = span.stop
    return [(span, cells[span]) for span in spans] if end == size else None


def _find_fault(entries: Sequence[tuple[Box, None]], shape: Shape, fixed: Box) -> tuple[Box, int] | None:
    axis = len(fixed)
    rest = whole(shape[axis:])
    if len(entries) == 1 and entries[0][0][axis:] == rest:
        return None
    if not entries or not rest:
        return (*fixed, *rest), len(entries)
    if grid := _as_grid(entries, axis, shape[axis]):
        return next(filter(None, (_find_fault(cell, shape, (*fixed, span)) for span, cell in grid)), None)
    cuts, slabs = _slabs(entries, axis, 0, shape[axis])
    for (start, stop), slab in zip(itertools.pairwise(cuts), slabs, strict=True):
        # Within a slab, which boxes hold an index depends only on its remainder.
        period = math.lcm(*{box[axis].step for box, _ in slab})
        for first in range(start, min(start + period, stop)):
            holders = [entry for entry in slab if first in entry[0][axis]]
            if fault := _find_fault(holders, shape, (*fixed, range(first, stop, period))):
                return fault
    return None


class BoxIndex(Generic[Item]):
    """Finds the items whose boxes meet a query, without visiting the thousands that do not."""

    __slots__ = ("_axis", "_children", "_cuts", "_entries")
    _LEAF_SIZE = 4

    def __init__(self, entries: Sequence[tuple[Box, Item]], axis: int = 0) -> None:
        self._entries = [entry for entry in entries if all(entry[0])]
        self._axis = axis
        self._cuts: Sequence[int] = ()
        self._children: Sequence[BoxIndex[Item]] = ()
        if len(self._entries) > self._LEAF_SIZE and axis < len(self._entries[0][0]):
            self._cuts, slabs = _slabs(self._entries, axis)
            self._children = [BoxIndex(slab, axis + 1) for slab in slabs]

    def overlaps(self, query: Box) -> Iterator[tuple[Box, Item]]:
        """Each item that meets `query`, with the part that the two share."""
        if not all(query):
            return
        for box, item in {id(entry): entry for entry in self._candidates(query)}.values():
            shared = intersect(box, query)
            if shared is not None:
                yield shared, item

    def _candidates(self, query: Box) -> Iterator[tuple[Box, Item]]:
        if not self._children:
            yield from self._entries
            return
        span = query[self._axis]
        first = max(bisect_right(self._cuts, span.start) - 1, 0)
        for child in self._children[first : bisect_right(self._cuts, span[-1])]:
            yield from child._candidates(query)


def recent_indexes(entries_of: Callable[[str], Sequence[tuple[Box, Item]]]) -> Callable[[str], BoxIndex[Item]]:
    """Each tensor's index, kept only while it is in use. Tensors are read one after another."""
    return lru_cache(maxsize=64)(lambda name: BoxIndex(entries_of(name)))

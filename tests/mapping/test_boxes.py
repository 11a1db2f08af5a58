"""The geometry, against numpy's indexing."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mcore_bridge.mapping.boxes import BoxIndex, find_tiling_fault, flat_range, intersect, positions, split, volume
from tests.support.strategies import boxes_in, index_of, numbered, shapes, tilings


@given(st.data(), shapes)
def test_intersection_and_positions(data, shape):
    array, a, b = numbered(shape), data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    expected = np.intersect1d(array[index_of(a)], array[index_of(b)])
    shared = intersect(a, b)
    if shared is None:
        assert not expected.size
    else:
        assert array[index_of(a)][positions(shared, a)].ravel().tolist() == expected.tolist()


@given(st.data(), shapes, st.integers(1, 40))
def test_split_keeps_row_major_order_within_the_limit(data, shape, limit):
    array, box = numbered(shape), data.draw(boxes_in(shape))
    parts = list(split(box, limit))
    assert max(map(volume, parts)) <= limit
    assert [x for part in parts for x in array[index_of(part)].ravel()] == array[index_of(box)].ravel().tolist()


@given(st.data(), shapes)
def test_flat_range(data, shape):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    parts = list(flat_range(shape, start, stop))
    assert [x for part in parts for x in numbered(shape)[index_of(part)].ravel()] == list(range(start, stop))
    assert len(parts) <= max(2 * len(shape) - 1, 1)


@given(st.data(), shapes, st.integers(0, 1), st.integers(0, 1))
def test_a_tiling_fault_is_found_exactly_when_there_is_one(data, shape, dropped, added):
    boxes = data.draw(tilings(shape))[dropped:] + [data.draw(boxes_in(shape)) for _ in range(added)]
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[index_of(box)] += 1
    fault = find_tiling_fault(boxes, shape)
    assert (fault is None) == (counts == 1).all()
    if fault:
        assert fault[1] != 1 and (counts[index_of(fault[0])] == fault[1]).all()


@given(st.data(), shapes)
def test_the_index_finds_what_a_scan_finds(data, shape):
    boxes, query = data.draw(st.lists(boxes_in(shape), max_size=20)), data.draw(boxes_in(shape))
    found = BoxIndex([(box, number) for number, box in enumerate(boxes)]).overlaps(query)
    assert sorted(n for _, n in found) == [n for n, box in enumerate(boxes) if intersect(box, query) is not None]

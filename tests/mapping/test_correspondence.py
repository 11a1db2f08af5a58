import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcore_bridge import BridgeError
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.links import Link, Window
from tests.support.strategies import ArrayStore, boxes_in, index_of, numbered, shapes, tilings


@given(st.data(), shapes)
def test_links_with_steps_and_permuted_axes_read_both_ways(data, shape):
    near, far, links = numbered(shape), {}, []
    for number, box in enumerate(data.draw(tilings(shape))):
        axes = tuple(data.draw(st.permutations(range(len(shape)))))
        part = far[f"far{number}"] = near[index_of(box)].transpose(axes)
        links.append(Link(Window("near", shape, box, axes), Window.of(f"far{number}", part.shape)))
    correspondence = Correspondence(links)
    view, query = correspondence.near_view(ArrayStore(far), "far"), data.draw(boxes_in(shape))
    assert np.array_equal(view.read("near", query), near[index_of(query)])
    back = correspondence.far_view(view, "near")
    for name, part in far.items():
        query = data.draw(boxes_in(part.shape))
        assert np.array_equal(back.read(name, query), part[index_of(query)])


def test_a_transposed_expert_with_interleaved_rows():
    stack = numbered((3, 4, 4))  # square, so that no shape can tell the orientation
    links = []
    for expert in range(3):
        fused, rows = Window.of(f"fc1.{expert}", (4, 4)), Window.of("stack", stack.shape).at(expert).transposed()
        links += [Link(fused.rows(0, 2), rows.rows(0, 2, step=2)), Link(fused.rows(2, 2), rows.rows(1, 2, step=2))]
    view = Correspondence(links).near_view(ArrayStore({"stack": stack}), "stack")
    assert np.array_equal(view.read("fc1.1"), np.concatenate([stack[1].T[::2], stack[1].T[1::2]]))


NEAR, FAR = Window.of("near", (4,)), Window.of("far", (4,))


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ([Link(NEAR.rows(0, 3), FAR.rows(0, 3))], r"far\[3:4\] 0 times"),
        ([Link(NEAR.rows(0, 2), FAR.rows(0, 2)), Link(NEAR.rows(2, 2), FAR.rows(0, 2))], r"far\[0:2\] 2 times"),
        ([Link(NEAR.rows(0, 2), FAR.rows(0, 2)), Link(NEAR.rows(1, 2), FAR.rows(2, 2))], r"near\[1:2\] 2 times"),
        ([Link(NEAR.rows(0, 1), FAR.rows(0, 2)), Link(NEAR.rows(1, 3), FAR.rows(2, 2))], "unequal parts"),
    ],
)
def test_an_incomplete_account_is_refused(links, message):
    with pytest.raises(BridgeError, match=message):
        Correspondence(links).near_view(ArrayStore({"far": numbered((4,))}), "far")

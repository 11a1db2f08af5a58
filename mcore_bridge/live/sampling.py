"""The sample by which a live model's base weights are known again."""

import numpy as np

from mcore_bridge.checkpoints.base_sample import BaseSample, sampled_boxes
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.live.loading import PartStore
from mcore_bridge.mapping.boxes import intersect, shape_of
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY
from mcore_bridge.mapping.links import matching_box, matching_view
from mcore_bridge.mapping.store import main_dtype, part_of
from mcore_bridge.modeling.ranks import world
from mcore_bridge.transforms.floats import decode


def sample_of(live: LiveModel) -> BaseSample:
    """Collective. It leaves out what is trained whole, and the embedding and the head, which may be new."""
    layout, dtype = live.layout, main_dtype(live.layout.tensors)
    boxes, trained = sampled_boxes(layout.exported), live.lora.trained_whole if live.lora else ()
    links = [
        link
        for link in layout.correspondence.links
        if link.far.name in boxes and layout.tensors[link.near.name].dtype == dtype
        if link.near.name not in trained and not link.near.name.endswith((EMBEDDING_KEY, HEAD_KEY))
    ]
    bits = {link.far.name: np.zeros(shape_of(boxes[link.far.name]), dtype.carrier) for link in links}
    store = PartStore(layout.local, live.tensors)
    for near, far in links:
        if near.name in store.tensors and (part := intersect(far.box, boxes[far.name])):
            target = matching_view(part_of(bits[far.name], part, boxes[far.name]), far, near)
            store.read_into(near.name, matching_box(part, far, near), target)
    # A rank has zeros where it holds nothing.
    shares = world().gather({name: row for name, row in bits.items() if row.any()})
    for name, row in (pair for share in shares for pair in share.items()):
        np.copyto(bits[name], row, where=row != 0)
    return BaseSample(dtype, {name: decode(row, dtype)[0] for name, row in bits.items()})

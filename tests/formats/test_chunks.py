from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mcore_bridge.formats import chunks
from mcore_bridge.formats.chunks import ChunkStore, Location
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.storage import reading
from tests.support.strategies import boxes_in, index_of, numbered, shapes, tilings


@given(st.data(), shapes, st.sampled_from([8, 64, 1 << 20]), st.sampled_from([0, 1 << 20]))
def test_any_box_of_chunks_with_any_strides(tmp_path_factory, data, shape, block, gap):
    array, path, content, placed = numbered(shape), tmp_path_factory.getbasetemp() / "chunks", b"odd", []
    for box in data.draw(tilings(shape)):
        order = data.draw(st.permutations(range(len(shape))))
        stored = array[index_of(box)].transpose(order).copy()
        strides = tuple(stride // 4 for stride in stored.transpose(np.argsort(order).tolist()).strides)
        placed.append((box, Location(path, len(content), strides)))
        content += stored.tobytes() + b"gap"
    path.write_bytes(content)
    store, query = ChunkStore({"t": TensorInfo(shape, FLOAT32)}, {"t": placed}, path), data.draw(boxes_in(shape))
    with mock.patch.object(chunks, "BLOCK_BYTES", block), mock.patch.object(reading._OnDisk, "cheap_gap", gap):
        assert np.array_equal(store.read("t", query), array[index_of(query)])

"""Each parser, with valid files to start from. A parser may raise BridgeError, and nothing else."""

import argparse
import io
import json
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.chunks import ChunkStore
from mcore_bridge.formats.mindspore import weight_file
from mcore_bridge.formats.mindspore.strategy import read_strategy
from mcore_bridge.formats.mindspore.wire import encode
from mcore_bridge.formats.pickles import archive_reader, inert
from mcore_bridge.formats.pickles.archive_writer import saved, tensor_frame
from mcore_bridge.formats.torch_dist import writer
from mcore_bridge.formats.torch_dist.reader import open_torch_dist
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import Store, TensorInfo

TENSORS = {"a": TensorInfo((2, 3), DTYPES["bfloat16"]), "b": TensorInfo((), DTYPES["uint16"])}


class Target(NamedTuple):
    file_name: str
    parse: Callable[[Path], object]
    seeds: Callable[[Path], list[bytes]]  # may put other files that the parser needs into the folder

    def accepts(self, folder: Path, data: bytes) -> bool:
        (folder / self.file_name).write_bytes(data)
        with suppress(BridgeError):
            self.parse(folder / self.file_name)
            return True
        return False


def _read_some(store: Store) -> None:
    for name, info in store.tensors.items():
        for block in info.blocks(tuple(range(min(size, 1 if axis > 2 else 8)) for axis, size in enumerate(info.shape))):
            store.read(name, block)


def _parse_archive(path: Path) -> None:
    if tensor := archive_reader.as_tensor(archive_reader.load(path), path):
        _read_some(ChunkStore({"t": tensor.info}, {"t": [(whole(tensor.info.shape), tensor.location)]}, path))


def _archive(info: TensorInfo) -> bytes:
    frame, values = tensor_frame(info), bytes(info.nbytes)
    return frame.header + values + frame.trailer(zlib.crc32(values))


def _archive_seeds(_: Path) -> list[bytes]:
    """Also with zero checksums, which are not checked, so that a changed pickle is parsed."""
    archives = [*map(_archive, TENSORS.values()), saved({"a": [1.5, None]})]
    pickles = [zipfile.ZipFile(io.BytesIO(archive)).infolist()[0] for archive in archives]
    return archives + [a.replace(struct.pack("<I", p.CRC), bytes(4)) for a, p in zip(archives, pickles, strict=True)]


def _pickle_seeds(_: Path) -> list[bytes]:
    shared = [1, -70000, 2**70, 1.5, "é", b"\0", None, True]
    value = argparse.Namespace(a=OrderedDict({(1, 2): shared}), b=(shared, {3}, frozenset("x")), c=bytearray(2))
    return [pickle.dumps(value, protocol) for protocol in (0, 1, 2, 4, 5)]


def _safetensors_seeds(_: Path) -> list[bytes]:
    file = safetensors.lay_out("", TENSORS)
    header = file.segments[0].pieces[0]
    assert isinstance(header, bytes)
    return [header.ljust(file.size, b"\0")]


def _metadata_seeds(folder: Path) -> list[bytes]:
    matrix = Window.of("a", (2, 3))
    parameters = [matrix.rows(0, 1), matrix.rows(1, 1), Window.of("b", ())]
    output = writer.lay_out(TENSORS, parameters, ["a._extra_state/shard_0_1"], {"args": {}}, [], 1 << 20)
    chunks = [TensorInfo((1, 3), TENSORS["a"].dtype)] * 2 + [TENSORS["b"]]
    (folder / "__0_0.distcp").write_bytes(saved([None]) + b"".join(map(_archive, chunks)))
    return [output.markers[0].content]


def _ckpt_seeds(_: Path) -> list[bytes]:
    def entry(name: bytes, dims: list[int], kind: bytes, content: bytes) -> bytes:
        return encode(1, encode(1, name) + encode(2, encode(1, *dims) + encode(2, kind) + encode(3, content)))

    body = entry(b"a", [2, 3], b"Int16", bytes(6)) * 2 + entry(b"b", [0], b"Bool", b"\1") + entry(b"c", [], b"str", b"")
    return [body, body + b"crc_num" + zlib.crc32(body).to_bytes(10, "big")]


def _strategy_seeds(folder: Path) -> list[bytes]:
    layouts = {
        "a": {"dev_matrix": [2, 4], "tensor_map": [0, -1], "opt_weight_shard_step": 4, "opt_weight_shard_size": 2},
        "b": {"dev_matrix": [2, 2, 2], "tensor_map": [[0, 2], 1], "tensor_shape": [4, 2]},
    }
    operators = {"op": {"stage": 0, "parallel_strategy": [[2, 4]]}}
    path = folder / "seed.json"
    path.write_text(json.dumps({"parallel_strategy_item": operators, "parallel_layout_item": layouts}))
    return [path.read_bytes(), read_strategy(path).merged()]


def _parse_strategy(path: Path) -> None:
    strategy = read_strategy(path)
    strategy.merged()
    for stage in strategy.stages.values():
        for layout, _ in stage.values():
            assert all(at < cuts for at, cuts in zip(layout.part_of(layout.ranks - 1), layout.cuts, strict=True))


TARGETS = {
    "safetensors": Target(
        "model.safetensors",
        lambda path: _read_some(safetensors.store_of(safetensors.read_header(path), path)),
        _safetensors_seeds,
    ),
    "zip": Target("common.pt", _parse_archive, _archive_seeds),
    "pickle": Target("data.pkl", lambda path: repr(inert.loads(path.read_bytes(), path)), _pickle_seeds),
    "metadata": Target(".metadata", lambda path: _read_some(open_torch_dist(path.parent).weights), _metadata_seeds),
    "ckpt": Target(
        "weights.ckpt",
        lambda path: _read_some(weight_file.store_of(weight_file.read_weight_file(path).tensors, path)),
        _ckpt_seeds,
    ),
    "strategy": Target("strategy.ckpt", _parse_strategy, _strategy_seeds),
}

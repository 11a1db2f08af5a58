"""Writes MindSpore's files from the format's description, sharing no code with the reader.

`tests/checkpoints/test_mindspore_real.py` holds these writers and `slices` against MindSpore itself.
"""

import json
import math
import re
import zlib
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file


def varint(value):
    value &= (1 << 64) - 1
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def numbers(field, *values):
    return b"".join(varint(field << 3) + varint(value) for value in values)


def blob(field, content):
    content = content.encode() if isinstance(content, str) else content
    return varint(field << 3 | 2) + varint(len(content)) + content


def record(name, dims, kind, content):
    return blob(1, blob(1, name) + blob(2, numbers(1, *dims) + blob(2, kind) + blob(3, content)))


def save_weights(path, arrays, crc=False, record_bytes=1 << 29):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path, {"format": "ms"})
        return path
    data = b""
    for name, array in arrays.items():
        kind, content = array.dtype.name.capitalize().replace("Uint", "UInt"), array.tobytes()
        for start in range(0, max(len(content), 1), record_bytes):
            data += record(name, array.shape, kind, content[start : start + record_bytes])
    path.write_bytes(data + (b"crc_num" + zlib.crc32(data).to_bytes(10, "big") if crc else b""))
    return path


class Cut(NamedTuple):
    devices: list
    tensor_map: list  # for each tensor axis, a device axis counted from the right, -1, or a list of axes
    optimizer_size: int = 0

    @property
    def groups(self):
        """For each tensor axis, its device axes counted from the left."""
        listed = [axes if isinstance(axes, list) else [axes] for axes in self.tensor_map]
        return [[len(self.devices) - 1 - axis for axis in axes if axis >= 0] for axes in listed]

    @property
    def spare(self):
        used = [axis for axes in self.groups for axis in axes]
        return [axis for axis, size in enumerate(self.devices) if axis not in used and size > 1]

    @property
    def pieces(self):
        return {0: 1, -1: math.prod(self.devices[a] for a in self.spare)}.get(self.optimizer_size, self.optimizer_size)

    @property
    def optimizer_step(self):
        return math.prod(self.devices[self.spare[-1] + 1 :]) if self.optimizer_size else 0


def slices(array, cut):
    """Each rank's, and a key that is equal for ranks with the same one."""
    for place in np.ndindex(*cut.devices):
        part, key = array, []
        for axis, group in enumerate(cut.groups):
            for device_axis in group:
                part = np.split(part, cut.devices[device_axis], axis)[place[device_axis]]
                key.append(place[device_axis])
        if cut.pieces > 1:
            copy = np.ravel_multi_index([place[a] for a in cut.spare], [cut.devices[a] for a in cut.spare])
            part = np.split(part, cut.pieces)[copy % cut.pieces]
            key.append(copy % cut.pieces)
        yield part, tuple(key)


def save_strategy(path, stage, cuts, shapes=None, **extra):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        layouts = {
            name: {
                "dev_matrix": cut.devices,
                "tensor_map": cut.tensor_map,
                "tensor_shape": list(shapes[name]) if shapes else [],
                "field": 0,
                "opt_weight_shard_step": cut.optimizer_step,
                "opt_weight_shard_size": cut.optimizer_size,
                **extra,
            }
            for name, cut in cuts.items()
        }
        operators = {f"MatMul-op{stage}": {"stage": stage, "parallel_strategy": [[1, 1], [2, 1]]}}
        table = {"current_stage": 1, "parallel_strategy_item": operators, "parallel_layout_item": layouts}
        path.write_text(json.dumps(table))
        return
    data = numbers(1, 1) + blob(2, blob(1, f"MatMul-op{stage}") + blob(2, numbers(1, stage) + blob(2, numbers(1, 1))))
    for name, cut in cuts.items():
        maps = [cut.tensor_map]
        if any(isinstance(axes, list) for axes in cut.tensor_map):
            maps = [axes if isinstance(axes, list) else [axes] for axes in cut.tensor_map]
            maps += [[]] * (len(maps) == 1)
        layout = blob(1, numbers(1, *cut.devices)) + b"".join(blob(2, numbers(1, *axes)) for axes in maps)
        layout += blob(3, numbers(1, *extra.get("param_split_shape", ()))) + blob(4, b"")
        layout += numbers(5, extra.get("field", 0)) + numbers(6, cut.optimizer_step) + numbers(7, cut.optimizer_size)
        data += blob(3, blob(1, name) + blob(2, layout))
    path.write_bytes(data)


def save_run(folder, arrays, stages, extension=".safetensors", strategy=".ckpt", dedup=None, step="1_1", **options):
    """`stages` has a dict of cuts for each. `dedup` is a generator that picks the one rank to keep each slice."""
    size = math.prod(next(iter(stages[0].values())).devices)
    for number, cuts in enumerate(stages):
        ranks = [{"step_num": np.array(int(step.partition("_")[2]))} for _ in range(size)]
        for name, cut in cuts.items():
            parts, taken = list(slices(arrays[name], cut)), set()
            for rank in dedup.permutation(size) if dedup else range(size):
                if not dedup or parts[rank][1] not in taken:
                    ranks[rank][name] = parts[rank][0]
                    taken.add(parts[rank][1])
        for rank, held in enumerate(ranks, number * size):
            save_weights(folder / f"checkpoint/rank_{rank}/m_rank_{rank}-{step}{extension}", held, **options)
            shapes = {name: arrays[name].shape for name in cuts}
            save_strategy(folder / f"strategy/ckpt_strategy_rank_{rank}{strategy}", number, cuts, shapes)
    return folder / "checkpoint", folder / "strategy"


def random_cut(rng, ranks):
    """Any layout on this many ranks, and a shape that it divides."""
    devices = []
    while math.prod(devices) < ranks or not devices:
        left = ranks // math.prod(devices)
        devices.append(int(rng.choice([size for size in range(1, left + 1) if left % size == 0])))
    groups = [[] for _ in range(rng.integers(1, 4))]
    for axis in rng.permutation(len(devices)):
        group = groups[rng.integers(len(groups))]
        if rng.random() < 0.6:
            group.append(int(axis))
    cut = Cut(devices, [axes if len(axes) > 1 else axes[0] if axes else -1 for axes in groups])
    order = [axis for axes in cut.groups for axis in axes if devices[axis] > 1]
    disputed = cut.spare == [0] and order != sorted(order)  # MindSpore's tools contradict the tensor map.
    if cut.spare and rng.random() < 0.5 and not disputed:
        last = devices[cut.spare[-1]]
        cut = cut._replace(optimizer_size=int(rng.choice([-1, *(k for k in range(2, last + 1) if last % k == 0)])))
    shape = [math.prod(devices[axis] for axis in axes) * int(rng.integers(1, 4)) for axes in cut.groups]
    return cut, (shape[0] * cut.pieces, *shape[1:])


def assert_same_arrays(actual, expected):
    assert expected and sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name


RENAMES = {
    "embed_tokens.weight": "tok_embeddings.embedding_weight",
    "model.norm.": "model.norm_out.",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "block_sparse_moe.gate": "feed_forward.router.dense",
    r"block_sparse_moe\.experts\.\d+": "feed_forward.ffn",
}


def mindformers(folder):
    """A Hugging Face model's weights as MindFormers holds them."""
    groups = {}
    by_expert = sorted(load_file(folder / "model.safetensors").items(), key=lambda item: (len(item[0]), item[0]))
    for name, array in by_expert:
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        groups.setdefault(name, []).append(array)
    return {name: np.stack(group) if ".ffn." in name else group[0] for name, group in groups.items()}


def parallel(arrays, dp, tp, pp, optimizer=False):
    """Experts are cut over the data-parallel ranks. Other matrices are optimizer-sharded over them, if asked."""
    stages = [{} for _ in range(pp)]
    for name, array in arrays.items():
        layer = re.search(r"layers\.(\d+)", name)
        stage = int(layer[1]) * pp // 4 if layer else 0 if "tok_" in name else pp - 1
        tensor_map = [-1] * array.ndim
        if "layers" in name and "norm" not in name and "router" not in name:
            tensor_map[-1 if re.search(r"\.w[o2]\.weight", name) else max(array.ndim - 2, 0)] = 0
        elif array.ndim == 2:
            tensor_map[1] = 0
        if array.ndim == 3:
            tensor_map[0] = 1
        sharded = optimizer and array.ndim == 2 and "layers" in name
        stages[stage][name] = Cut([dp, tp], tensor_map, dp if sharded else 0)
    return stages

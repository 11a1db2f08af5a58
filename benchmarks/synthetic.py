"""Checkpoints of any size, without building a model."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Account, Description
from mcore_bridge.checkpoints.optimizer_state import ROLES, Group, OptimizerState, Run
from mcore_bridge.formats.huggingface import writer as huggingface_writer
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist import writer as torch_dist_writer
from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import BFLOAT16, FLOAT32
from mcore_bridge.mapping.layout import Layout, Placement, extra_state_keys
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import BLOCK_BYTES, Store, TensorInfo
from mcore_bridge.optimizer import to_huggingface, to_megatron
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transforms.cast import CastStore

_SHARD_BYTES = 5 * 10**9


class Noise(Store):
    """Every tensor of a config in bfloat16, with values like those of trained weights."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.model = Description(config, "the synthetic config").model
        self.companions = [OutputFile.holding("config.json", json.dumps(config).encode())]
        self.tensors = {
            link.far.name: TensorInfo(link.far.shape, BFLOAT16) for rule in self.model.rules for link in rule.links
        }
        values = np.random.default_rng(0).standard_normal(BLOCK_BYTES, np.float32) * np.float32(0.02)
        self._bits = (values.view(np.uint32) >> 16).astype(np.uint16)

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        start = hash((name, box)) % (len(self._bits) - out.size)
        out[...] = self._bits[start : start + out.size].reshape(out.shape)


def save_huggingface(folder: Path, config: dict[str, Any], *, sparse: bool = False) -> Path:
    noise = Noise(config)
    return _save(folder, huggingface_writer.lay_out(noise.tensors, noise.companions, _SHARD_BYTES), noise, sparse)


def save_megatron(folder: Path, config: dict[str, Any], *, ranks: int, tp: int = 1, sparse: bool = False) -> Path:
    """A file for each rank, and each weight in the chunks that tensor parallelism cuts."""
    noise, layout = Noise(config), Layout()
    placement = Placement(noise.model.rules, layout)
    store = placement.correspondence().near_view(noise, "noise")
    chunks = [
        chunk
        for rule, place in zip(placement.rules, placement.places, strict=True)
        for chunk in _cut(place, rule.tp_axis, tp * 2 if rule.gated else tp)
    ]
    common = megatron.common_state(noise.model.arch, BFLOAT16.name, layout)
    objects = extra_state_keys(placement)
    output = torch_dist_writer.lay_out(store.tensors, chunks, objects, common, noise.companions, 1 << 62, ranks)
    return _save(folder, output, store, sparse)


def save_with_state(folder: Path, config: dict[str, Any]) -> tuple[Path, Path]:
    """Sparse files of both formats, with an optimizer's state as a conversion writes it."""
    noise, layout, account = Noise(config), Layout(), Account()
    settings = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
    run = Run(step=1, groups=[Group(settings, list(noise.tensors))])
    state = OptimizerState(dict.fromkeys(ROLES, CastStore(noise, FLOAT32)), run, [])
    model = huggingface_writer.lay_out(noise.tensors, noise.companions, _SHARD_BYTES)
    beside = replace(model, files=[*model.files, *to_huggingface.lay_out(state, _SHARD_BYTES, 1)[1]])
    resumable = to_megatron.resumable(state, noise.model, noise, layout, True, account)
    _, output = megatron.lay_out(noise.model, noise, layout, noise.companions, _SHARD_BYTES, 1, "", account, resumable)
    return _save(folder / "hf", beside, noise, sparse=True), _save(folder / "mcore", output, noise, sparse=True)


def _cut(place: Window, tp_axis: int | None, parts: int) -> Iterator[Window]:
    if tp_axis is None:
        yield place
        return
    axis = place.axes[tp_axis]
    size = len(place.box[axis]) // parts
    for start in range(0, size * parts, size):
        yield place._replace(box=(*place.box[:axis], range(start, start + size), *place.box[axis + 1 :]))


def _save(folder: Path, output: Output, store: Store, sparse: bool) -> Path:
    if not sparse:
        Delivery(folder).write(output, lambda writer: writer.write(store, None))
        return folder
    for file in output.all_files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        # Planning reads a safetensors file's header, and nothing of a .distcp file.
        header = file.segments[0].pieces[0] if file.segments else file.content
        assert isinstance(header, bytes)
        (folder / file.name).write_bytes(header)
        os.truncate(folder / file.name, file.size)
    return folder

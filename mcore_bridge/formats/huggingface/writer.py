"""Lays out a Hugging Face model folder."""

import math
from collections.abc import Container, Mapping, Sequence

from mcore_bridge.formats import safetensors
from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE
from mcore_bridge.formats.output import Output, OutputFile, pack
from mcore_bridge.mapping.store import TensorInfo, total_bytes


def lay_out(
    tensors: Mapping[str, TensorInfo],
    companions: Sequence[OutputFile],
    max_shard_size: int,
    writers: int = 1,
    late: Container[str] = (),
) -> Output:
    groups = pack(((name, info.nbytes) for name, info in tensors.items()), max_shard_size, writers)
    shards = []
    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        shard = SINGLE_FILE if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        shards.append(safetensors.lay_out(shard, {name: tensors[name] for name in names}, late=late))
        weight_map |= dict.fromkeys(names, shard)
    index = {
        "metadata": {
            "total_size": total_bytes(tensors),
            "total_parameters": sum(math.prod(info.shape) for info in tensors.values()),
        },
        "weight_map": dict(sorted(weight_map.items())),
    }
    # transformers opens a lone model.safetensors without the index, but nothing without the config.
    config = [file for file in companions if file.name == CONFIG]
    return Output(
        files=[*shards, *(file for file in companions if file.name != CONFIG)],
        markers=[*config, OutputFile.holding(INDEX, json_bytes(index))],
    )

"""DeepSpeed's universal checkpoint: a folder for each parameter, with its float32 master and its moments whole."""

import math
from collections.abc import Iterator
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.deepspeed.partitions import FlatTensor, Run
from mcore_bridge.formats.deepspeed.rank_files import ModelFile
from mcore_bridge.formats.files import COPY_AGAIN, inside
from mcore_bridge.formats.pickles import archive_reader
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import TensorInfo

PARAMETERS = "zero"
MASTER = "fp32"
SETTINGS = "optimizer_state.pt"


def is_universal(folder: Path) -> bool:
    return (folder / PARAMETERS).is_dir()


def tensors(model: ModelFile, kind: str = MASTER) -> Iterator[tuple[str, FlatTensor, Path]]:
    """One file of each trained parameter. From stage 3 it is flat and may be padded, and else it has its shape."""
    for name, shape in (item for group in model.groups for item in group.items()):
        path = inside(model.path.parent, f"{PARAMETERS}/{name}/{kind}.pt", model.path)
        saved = archive_reader.load(path)
        tensor = archive_reader.as_tensor(saved.get("param") if isinstance(saved, dict) else saved, path)
        size, info = math.prod(shape), TensorInfo(shape, FLOAT32)
        flat = (TensorInfo((length,), FLOAT32) for length in (size, size + -size % model.world))
        if tensor is None or tensor.info not in (info, *flat):
            held = tensor.info if tensor else "no tensor"
            raise BridgeError(f"{path} holds {held}, but {model.path.name} calls for {info}. {COPY_AGAIN}")
        yield name, FlatTensor(info, [Run.of(tensor.info, tensor.location)].copy), path

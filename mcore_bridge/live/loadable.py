"""A checkpoint's folder in a form that megatron-core's loader takes, and that is safe to give it.

That loader may unpickle `.metadata` without limits, and it fails on a common state that names
classes of another version. Neither is needed to load the tensors.
"""

import io
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata

from mcore_bridge.formats.files import json_bytes, parsing
from mcore_bridge.formats.pickles.inert import Inert
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA
from mcore_bridge.formats.torch_dist.writer import BACKEND_VERSIONS
from mcore_bridge.live.chunks_at_hand import RemoteChunks
from mcore_bridge.storage.bucket_path import in_bucket

_RECORDS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
}


class _RecordsOnly(pickle.Unpickler):
    saw_others = False

    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        self.saw_others = True
        return Inert


class Loadable(NamedTuple):
    folder: Path
    # Given the sharded state that is to be loaded, a block within which the folder has its chunks.
    at_hand: Callable[[dict[str, Any]], AbstractContextManager[None]] = lambda _: nullcontext()


@contextmanager
def loadable(folder: Path) -> Iterator[Loadable]:
    """The folder itself if all is plain, as in one that we wrote. Otherwise links to its tensors' files."""
    with parsing(folder / METADATA, "torch_dist index"):
        unpickler = _RecordsOnly(io.BytesIO((folder / METADATA).read_bytes()))
        index = unpickler.load()
    complete = not in_bucket(folder) and (folder / COMMON).exists() and (folder / BACKENDS).exists()
    if complete and not (unpickler.saw_others or torch.serialization.get_unsafe_globals_in_checkpoint(folder / COMMON)):
        yield Loadable(folder)
        return
    fields = index.state if isinstance(index, Inert) else vars(index)
    with tempfile.TemporaryDirectory() as name:
        view = Path(name)
        plain = Metadata(fields["state_dict_metadata"], storage_data=fields["storage_data"])
        (view / METADATA).write_bytes(pickle.dumps(plain))
        (view / BACKENDS).write_bytes(json_bytes(BACKEND_VERSIONS))
        torch.save({}, view / COMMON)
        if in_bucket(folder):
            yield Loadable(view, RemoteChunks(folder, view).at_hand)
            return
        for top in {Path(place.relative_path).parts[0] for place in plain.storage_data.values()}:
            (view / top).symlink_to(folder / top)
        yield Loadable(view)

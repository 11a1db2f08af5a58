"""Temporary checkpoints, for what a check has to run but no real loader could read as it is."""

import tempfile
import uuid
from pathlib import Path

from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.formats.huggingface import writer
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import Store
from mcore_bridge.storage.bucket_path import afresh, in_bucket
from mcore_bridge.transfer.delivery import SCRATCH_PREFIX, Delivery
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transfer.sinks import remove_folder
from mcore_bridge.verify.trace import Subject

_SHARD_BYTES = 5 << 30


class Scratch:
    """A hidden folder inside `parent`, or in the temporary folder. It is made only if it is needed."""

    def __init__(self, parent: Path | None, ranks: Ranks) -> None:
        self._parent, self._ranks = parent, ranks
        self._folders: list[Path] = []

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        for folder in self._folders if self._ranks.rank == 0 else ():
            remove_folder(folder)

    def write(self, store: Store, output: Output) -> Path:
        self._folders.append(self._ranks.first(self._new_folder))
        Delivery(self._folders[-1], ranks=self._ranks).write(output, lambda files: files.write(store, None))
        return afresh(self._folders[-1])

    def _new_folder(self) -> Path:
        if self._parent and in_bucket(self._parent):
            return self._parent / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}"
        return Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self._parent))

    def model(self, source: Checkpoint, to_mcore: bool) -> Checkpoint:
        # The weights can be checked whatever is wrong with the tokenizer.
        assets = [OutputFile.copying(*asset) for asset in source.description.assets.items() if asset[1].is_file()]
        companions, weights = huggingface.companion_files(source.description, None, assets=assets), source.weights
        if to_mcore:
            layout, origin = Layout(source.model.arch.uniform_layers), str(source.path)
            laid_out = megatron.lay_out(source.model, weights, layout, companions, _SHARD_BYTES, 1, origin, Account())
        else:
            laid_out = weights, writer.lay_out(weights.tensors, companions, _SHARD_BYTES)
        folder = self.write(*laid_out)
        return self._ranks.on_all(lambda: open_checkpoint(str(folder)))

    def runnable(self, source: Checkpoint) -> Subject:
        """A format that has no loader here is run from a Hugging Face copy, which does not check its reading."""
        loads = source.format == huggingface.FORMAT and source.is_safetensors and not source.renamed
        if (loads or source.format == megatron.FORMAT) and not source.misread:
            return Subject(source)
        source.account.notes.append(f"The check ran a Hugging Face copy of {source.path} in its place.")
        unchecked = [read_by_us(source.path, source.format)]
        return Subject(self.model(source, to_mcore=False), original=source, unchecked=unchecked)


def read_by_us(path: object, kind: str) -> str:
    return f"the reading of {path} ({kind}), which our own code did and no other library"

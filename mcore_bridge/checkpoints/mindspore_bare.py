"""Writes a checkpoint's Hugging Face weights alone: without a config, or as a single file."""

from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.huggingface import writer
from mcore_bridge.formats.huggingface.assets import MANIFEST
from mcore_bridge.formats.output import Output
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store
from mcore_bridge.transfer.executor import Job
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.staging import sync
from mcore_bridge.transforms.cast import CastStore

_SHARD_BYTES = 5_000_000_000


def write_weights(source: Checkpoint, target: Path, dtype: DType | None, exist_ok: bool, progress: Progress) -> Store:
    """`target` is a folder, or a `.safetensors` file. Returns what was written."""
    weights = CastStore(source.weights, dtype) if dtype else source.weights
    if source.known_description:
        source.require_fit()
    provenance = {"source": str(source.path), "source_format": source.format, "options": {"dtype": str(dtype)}}

    def write(output: Output, folder: Path, exist_ok: bool) -> None:
        job = Job(output, folder, provenance, source.files, exist_ok, progress=progress)
        job.run(lambda file_writer: file_writer.write(weights, None))

    if target.suffix != ".safetensors":
        write(writer.lay_out(weights.tensors, [], _SHARD_BYTES), target, exist_ok)
        return weights
    if target.is_dir() or (target.exists() and not exist_ok):
        raise FileExistsError(f"{target} already exists. Choose another output, or pass --exist_ok to replace a file.")
    # A job makes a folder, out of which the whole file then moves.
    folder = target.with_name(f".{target.name}.mcore-bridge-whole")
    write(Output([safetensors.lay_out("weights", weights.tensors)], []), folder, exist_ok=True)
    (folder / "weights").replace(target)
    (folder / MANIFEST).unlink()
    folder.rmdir()
    sync(target.parent)
    return weights

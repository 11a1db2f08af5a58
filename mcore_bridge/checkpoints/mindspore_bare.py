"""Writes a checkpoint's Hugging Face weights alone: without a config, or as a single file."""

from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.files import is_same_file
from mcore_bridge.formats.huggingface import writer
from mcore_bridge.formats.huggingface.reader import SINGLE_FILE
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.manifest import MANIFEST
from mcore_bridge.formats.output import Output
from mcore_bridge.formats.paths import require_local
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store
from mcore_bridge.storage.mounts import sync
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.vacancy import require_apart
from mcore_bridge.transforms.cast import CastStore

_SHARD_BYTES = 5_000_000_000


def write_weights(
    source: Checkpoint, target: Path, dtype: DType | None, inputs: Ledger, exist_ok: bool, progress: Progress
) -> Store:
    """Write the tensors alone. `target` is a folder, or a `.safetensors` file. Returns what was written."""
    if source.adapter:
        raise BridgeError(
            f"{source.path} holds LoRA factors, and merging them needs a config. Pass --model and --lora_alpha, "
            "with a folder as the output."
        )
    weights = CastStore(source.weights, dtype) if dtype else source.weights
    if source.known_description:
        source.require_fit()
    provenance = {"source": str(source.path), "source_format": source.format, "options": {"dtype": str(dtype)}}

    def write(output: Output, folder: Path, exist_ok: bool) -> None:
        delivery = Delivery(folder, provenance, inputs, exist_ok, progress=progress)
        delivery.write(output, lambda file_writer: file_writer.write(weights, None))
        source.account.notes += delivery.replacement.notes(folder)
        source.account.warnings += delivery.warnings

    if target.suffix != ".safetensors":
        write(writer.lay_out(weights.tensors, [], _SHARD_BYTES), target, exist_ok)
        return weights
    require_local(target, "A single file", "Name a folder there.")
    if target.is_dir() or (target.exists() and not exist_ok):
        raise FileExistsError(f"{target} already exists. Choose another output, or pass --exist_ok to replace a file.")
    if target.exists() and any(is_same_file(target, file) for file in inputs.stamps):
        raise BridgeError(f"{target} is a file of the source, which is never written to. Choose another output.")
    if target.name == SINGLE_FILE or not source.path.is_file():  # Beside a file that was named, it misleads nobody.
        require_apart(target, inputs.stamps, "output")
    # A job makes a folder, out of which the whole file then moves.
    folder = target.with_name(f".{target.name}.mcore-bridge-whole")
    write(Output([safetensors.lay_out("weights", weights.tensors)], []), folder, exist_ok=True)
    (folder / "weights").replace(target)
    (folder / MANIFEST).unlink()
    folder.rmdir()
    sync(target.parent)
    return weights

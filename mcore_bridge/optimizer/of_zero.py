"""The state in DeepSpeed's rank files, or in its universal checkpoint."""

from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.optimizer_state import MASTER, MOMENTS
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.deepspeed import folders, reader, universal
from mcore_bridge.formats.deepspeed.partitions import FlatStore
from mcore_bridge.formats.deepspeed.rank_files import inner_optimizer
from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.pickles import archive_reader
from mcore_bridge.formats.state_dict import load_table
from mcore_bridge.optimizer.module_names import ByModuleName
from mcore_bridge.optimizer.values import STEP, WEIGHTS_ALONE, plain, require_adam


def of_zero(folder: Path, checkpoint: Checkpoint) -> ByModuleName:
    model, is_partitioned = reader.first_model_file(folder)
    if is_universal := universal.is_universal(folder):
        first = folder / universal.PARAMETERS / universal.SETTINGS
    elif folders.rank_files(folder, "optim") and model.groups:
        first = folders.every_rank(folder, "optim", model.world)[0]
    else:
        raise BridgeError(f"{folder} holds none of ZeRO's optimizer files. {WEIGHTS_ALONE}")
    with parsing(folder, "ZeRO checkpoint"):
        saved = load_table(first)
        inner = inner_optimizer(saved) or saved if is_universal else inner_optimizer(saved["optimizer_state_dict"])
        if not is_universal:
            require_adam({kind for own in inner["state"].values() for kind in own}, first)
        found = {
            role: reader.flat_state(model, is_partitioned, None if role == MASTER else role)
            for role in (MASTER, *MOMENTS)
        }
        # The optimizer's parameters are the flat vectors, each of which the model file lists.
        vectors = [(group, index) for group in inner["param_groups"] for index in group.get("params", ())]
        steps = {
            name: _step(folder, name, inner.get("state", {}).get(index, {}), group)
            for group, index in vectors
            for name in model.groups[index]
        }
        groups = [(g, [n for index in g.get("params", ()) for n in model.groups[index]]) for g in inner["param_groups"]]
    counts = load_table(model.path)
    progress = {
        "iteration": model.step,
        "samples": counts.get("global_samples"),
        "torch_schedule": plain(counts.get("lr_scheduler"), model.path),
    }
    stores = {role: FlatStore(tensors, folder) for role, (tensors, _) in found.items()}
    read = [file for _, files in found.values() for file in files]
    return ByModuleName(folder, stores, groups, steps, read, progress, is_partitioned and checkpoint.path == folder)


def _step(folder: Path, name: str, state: dict[str, Any], group: dict[str, Any]) -> Any:
    own = folder / universal.PARAMETERS / name / f"{STEP}.pt"
    return plain(archive_reader.load(own) if own.exists() else state.get(STEP, group.get(STEP)), folder)

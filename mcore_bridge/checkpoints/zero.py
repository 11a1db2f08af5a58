"""Opens a DeepSpeed checkpoint."""

from dataclasses import replace
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Checkpoint, OpenOptions
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.checkpoints.trained_module import open_trained
from mcore_bridge.formats.deepspeed.folders import last_save
from mcore_bridge.formats.deepspeed.reader import Zero, open_zero
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, main_dtype

FORMAT = "zero"


def open_zero_checkpoint(path: Path, options: OpenOptions) -> Checkpoint:
    saved = open_zero(last_save(path), options.master_weights)
    stored = Checkpoint(FORMAT, saved.folder, _weights(saved, options), saved.files, None)
    checkpoint = open_trained(stored, options, [saved.folder, saved.folder.parent], complete=saved.complete)
    if not options.master_weights:
        return checkpoint
    if not saved.trained_in and (dtype := main_dtype(saved.weights.tensors)) != FLOAT32:
        checkpoint.account.warnings.append(
            f"{saved.folder} names no master weights, as is usual without ZeRO. The {dtype} weights were widened."
        )
    # Frozen weights have no master copy, and zero_to_fp32 widens them too.
    return replace(checkpoint, weights=_cast(checkpoint.weights, FLOAT32))


def survey(path: Path, options: OpenOptions) -> Survey:
    saved = open_zero(last_save(path), options.master_weights)
    layout = {"zero_stage": saved.stage, "ranks": saved.world, "step": saved.step}
    return Survey(saved.folder, _weights(saved, options).tensors, saved.files, layout)


def _weights(saved: Zero, options: OpenOptions) -> Store:
    """The weights of a ZeRO save.

    Rounding a master weight gives the weight that the model ran with, as it does after each step.
    """
    if options.master_weights:
        return saved.weights
    rounded = (
        _cast(RenamedStore(saved.weights, {n: n for n, own in saved.trained_in.items() if own == dtype}), dtype)
        for dtype in set(saved.trained_in.values())
    )
    return JoinedStore(saved.weights, *rounded)


def _cast(store: Store, dtype: DType) -> Store:
    from mcore_bridge.transforms.cast import CastStore  # A pure copy is spared the import.

    return CastStore(store, dtype)

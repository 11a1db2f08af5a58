"""Runs megatron-core's own saver in this process, so that any failure of it ends on every rank as one error."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.strategies import common
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed import checkpoint
from torch.distributed.checkpoint.api import CheckpointException

from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.modeling.cpu import cpu_support

# Where each version writes a file on rank 0 alone. An error there would leave the other ranks waiting for it.
_ON_RANK_0 = (
    (serialization, "save_config"),
    (serialization, "save_common"),
    (getattr(common, "TorchCommonSaveStrategy", None), "save_common"),
)
_PROBE_BYTES = 1 << 20


def save(state: dict[str, Any], folder: Path, content_metadata: dict[str, Any], destination: Path) -> None:
    """Save a model with Megatron's own saver.

    Collective. `folder` is the empty one to write, and `destination` the one that an error names.
    """
    failures: list[BaseException] = []
    with ExitStack() as stack:
        stack.enter_context(cpu_support())
        for owner, name in _ON_RANK_0:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, _noting(getattr(owner, name), failures)))
        strategy = _InProcess("torch_dist", 1) if hasattr(strategies, "FileSystemWriterAsync") else None
        _noting(dist_checkpointing.save, failures)(state, str(folder), strategy, content_metadata=content_metadata)
    if failures:
        raise BridgeError(f"Could not save {destination}: {_cause(failures[0], folder)}") from failures[0]


def _noting(work: Callable[..., Any], failures: list[BaseException]) -> Callable[..., None]:
    def attempt(*args: Any, **kwargs: Any) -> None:
        try:
            work(*args, **kwargs)
        except CheckpointException as error:  # No Exception. It holds each rank's own, even a KeyboardInterrupt.
            causes = [cause for cause, _ in error.failures.values()]
            if interrupts := [cause for cause in causes if not isinstance(cause, Exception)]:
                raise interrupts[0] from None
            failures.extend(causes or [error])
        except Exception as error:
            failures.append(error)

    return attempt


def _cause(failure: Any, folder: Path) -> str:
    """Why a write failed.

    torch's archive writer does not pass on why a write failed, so the file system is asked again.
    """
    if not isinstance(failure, OSError):
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(os.urandom(_PROBE_BYTES))
                os.fsync(probe.fileno())
        except OSError as refusal:
            failure = refusal
    if isinstance(failure, OSError) and failure.strerror:
        return f"{failure.strerror}. Make room, or choose another folder."
    return f"megatron-core's saver failed with {type(failure).__name__}: {first_line(failure)}"


class _InProcess(strategies.TorchDistSaveShardedStrategy):
    """Megatron's plan, written by torch's own writer, as version 0.21 does it.

    Version 0.16 spawns a helper even for a synchronous save, and a spawned process runs the user's script again.
    """

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        by_key, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        checkpoint.save(
            strategies.mcore_to_pyt_state_dict(by_key, False),
            storage_writer=checkpoint.FileSystemWriter(checkpoint_dir),
            planner=strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )

"""Megatron's use of torch's distributed checkpoint: which tensors are the model's, and its common state."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_bridge.formats.files import (
    parsing,
)
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.pickles import archive_reader
from mcore_bridge.formats.pickles.inert import attributes
from mcore_bridge.formats.torch_dist.container import Container, open_container
from mcore_bridge.formats.torch_dist.folders import COMMON
from mcore_bridge.mapping.store import Store

_COMMON_OBJECT = "common_state/shard_0_1"
_TRAINING_STATE = re.compile(r"(^|\.)(optimizer|opt_param_scheduler|rng_state|rerun_state_machine\w*)\b|_extra_state$")


@dataclass(frozen=True)
class TorchDist:
    folder: Path
    weights: Store  # under the names on disk
    training_state: list[str]  # the tensors that are not the model's, and that were not looked at
    common: dict[str, Any]
    files: list[Path]

    @property
    def origin(self) -> str:
        return str(self.folder)

    @property
    def args(self) -> dict[str, Any]:
        return attributes(self.common.get("args"))


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.search(name) is not None


@parsed_once
def open_torch_dist(folder: Path) -> TorchDist:
    container = open_container(folder)
    with parsing(container.index, "torch_dist index"):
        training_state = dict.fromkeys(filter(is_training_state, container.entries))
    # A file that holds only optimizer state may have been deleted to save space.
    weights, files = container.tensors([name for name in container.entries if name not in training_state])
    return TorchDist(folder, weights, list(training_state), read_common(container), [container.index, *files])


def read_common(container: Container) -> dict[str, Any]:
    path = container.index.with_name(COMMON)
    if path.exists():
        return attributes(archive_reader.load(path))
    with parsing(container.index.parent, "common state"):
        saved = container.saved_object(_COMMON_OBJECT)
        return attributes(saved[0]) if saved else {}

"""What a checkpoint's files hold, whether or not a model can be made of it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.mapping.store import TensorInfo


class Survey(NamedTuple):
    path: Path
    tensors: Mapping[str, TensorInfo]
    files: Sequence[Path]
    layout: Mapping[str, Any]

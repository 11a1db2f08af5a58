"""A few values of the weights that an adapter was trained on, since what lies at their path may change."""

import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mcore_bridge.checkpoints import args_file
from mcore_bridge.errors import some_of
from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.huggingface.assets import ARGS
from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import DTYPES, DType
from mcore_bridge.mapping.store import Store, TensorInfo
from mcore_bridge.transforms.floats import decode, encode

_COLUMNS = 256
_COARSEST_ROUNDING = 2**-7


def sampled_boxes(tensors: Mapping[str, TensorInfo]) -> dict[str, Box]:
    """The start of the first row, of the last matrix of each kind."""
    matrices = sorted(name for name, info in tensors.items() if len(info.shape) == 2)
    last = {re.sub(r"\d+", "", name): name for name in matrices}
    return {name: (range(1), range(min(tensors[name].shape[1], _COLUMNS))) for name in last.values()}


@dataclass(frozen=True)
class BaseSample:
    dtype: DType  # of the live model
    rows: Mapping[str, np.ndarray]  # in float32

    @classmethod
    def recorded_in(cls, adapter: Path) -> "BaseSample | None":
        if not (stated := args_file.read(adapter).get(args_file.BASE_SAMPLE)):
            return None
        with parsing(adapter / ARGS, "sample of the base"):
            rows = {name: np.frombuffer(b64decode(text), "<f4") for name, text in stated["rows"].items()}
            return cls(DTYPES[stated["dtype"]], rows)

    @property
    def as_json(self) -> dict[str, Any]:
        rows = {name: b64encode(row.astype("<f4").tobytes()).decode() for name, row in self.rows.items()}
        return {"dtype": self.dtype.name, "rows": rows}

    def differing(self, other: "BaseSample") -> list[str]:
        """The matrices that both have, and that differ by more than their two dtypes explain."""
        rtol, atol = (0.0, 0.0) if self.dtype == other.dtype else (_COARSEST_ROUNDING, 1e-7)
        pairs = ((name, row, other.rows[name]) for name, row in self.rows.items() if name in other.rows)
        return [n for n, a, b in pairs if a.shape != b.shape or not np.allclose(a, b, rtol, atol, equal_nan=True)]

    def doubts(self, base: Store, origin: object, adapter: object) -> list[str]:
        """A warning, unless loading `base` would give these values."""
        rows, boxes = {}, sampled_boxes(base.tensors)
        for name in self.rows.keys() & boxes.keys():
            values = decode(base.read(name, boxes[name]), base.tensors[name].dtype)
            encode(values, self.dtype, rounded := np.empty(values.shape, self.dtype.carrier), name)
            rows[name] = decode(rounded, self.dtype)[0]
        if not (names := self.differing(BaseSample(self.dtype, rows))):
            return []
        return [
            f"{origin} is not what {adapter} was trained on: they differ in {some_of(names, 2)}. Unless you mean to "
            "change the base, name the checkpoint or the iteration that the run loaded."
        ]

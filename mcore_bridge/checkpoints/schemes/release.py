"""The tensors of a quantised release, which a scheme's file asks for by name and shape."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NoReturn

from mcore_bridge.architecture.config import Config
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store
from mcore_bridge.transforms.dequantise import Coded

FLOATS = ("float32", "float16", "bfloat16")
POWERS_OF_TWO = ("float8_e8m0fnu", "uint8")


@dataclass(frozen=True)
class Release:
    stored: Store
    settings: Config
    dtype: DType  # of the plain weights
    origin: object

    def optional(self, name: str) -> str | None:
        return name if name in self.stored.tensors else None

    def matrix(self, codes: str, dtype: str, kind: str) -> Shape:
        """The stored shape of codes that must be one matrix in this dtype."""
        info = self.stored.tensors[codes]
        if info.dtype.name != dtype or len(info.shape) != 2 or not all(info.shape):
            self.refuse(f"{codes} is {info}, but {kind} needs a matrix in {dtype}")
        return info.shape

    def require(self, name: str, dtypes: Collection[str], shape: Shape, codes: str, kind: str = "") -> str:
        """The name of a tensor that must go with these codes. It may lack or add axes of one that leave no doubt."""
        info = self.stored.tensors.get(name)
        shapes = [shape, tuple(size for side in shape for size in (side, 1))]
        shapes += [shape[:-1]] * (shape[-1] == 1) + [(), (1,)] * (math.prod(shape) == 1)
        if info is None or info.dtype.name not in dtypes or info.shape not in shapes:
            self.refuse(
                f"{codes} is {self.stored.tensors[codes]}{kind}, but {name} is {info or 'missing'}, where "
                f"{list(shape)} in {' or '.join(dtypes)} is needed"
            )
        return name

    def scaled(self, coded: Coded, dtypes: Collection[str]) -> Coded:
        """The same, once its scales are found to be in one of these dtypes, with one for each block."""
        self.require(coded.scales, dtypes, coded.grid, coded.codes, f" in blocks of {list(coded.block)}")
        return coded

    def refuse(self, problem: str) -> NoReturn:
        raise BridgeError(
            f"{self.origin} is quantised ({self.settings.get('quant_method')}): {problem}. Check that its "
            "quantization_config is its own and its files are complete, or convert the model's unquantised release."
        )

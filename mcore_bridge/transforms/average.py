"""The weighted mean of several models' tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Box, shape_of, split, volume
from mcore_bridge.mapping.dtypes import BFLOAT16
from mcore_bridge.mapping.store import Read, Store, TensorInfo, part_of
from mcore_bridge.transforms.floats import STEP_ELEMENTS, decode, decode_pairs, encode, encode_pairs, scratch

_READ_BYTES = 4 << 20  # of all models together, so that memory does not follow their number


class Term(NamedTuple):
    store: Store
    weight: float
    origin: str


class Averaged(Store):
    """The sum of each weight times its model's values, over the sum of the weights: in float32, and rounded once."""

    def __init__(self, terms: Sequence[Term], tensors: Mapping[str, TensorInfo]) -> None:
        self._terms = [term for term in terms if term.weight]
        self._total = np.float32(sum(term.weight for term in terms))
        self.tensors = tensors

    def sources(self, name: str, box: Box) -> Iterable[Read]:
        return [(term.store, name, box) for term in self._terms]

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        width = sum(term.store.tensors[name].dtype.itemsize for term in self._terms)
        for part in split(box, max(_READ_BYTES // width, 1)):
            held, target = [], part_of(out, part, box)
            for number, term in enumerate(self._terms):
                held.append(scratch(f"model {number}", (volume(part),), term.store.tensors[name].dtype.carrier))
                term.store.read_into(name, part, held[-1].reshape(shape_of(part)))
            result = target.reshape(-1) if target.flags.c_contiguous else np.empty(volume(part), out.dtype)
            if self.tensors[name].dtype.is_float:
                self._mean(name, held, result)
            else:
                result[:] = self._common(name, held)
            if not target.flags.c_contiguous:
                target[...] = result.reshape(shape_of(part))

    def _mean(self, name: str, held: Sequence[np.ndarray], out: np.ndarray) -> None:
        dtypes, wanted = [term.store.tensors[name].dtype for term in self._terms], self.tensors[name].dtype
        in_pairs = {*dtypes, wanted} == {BFLOAT16} and len(out) % 2 == 0
        with np.errstate(all="ignore"):
            for start in range(0, len(out), STEP_ELEMENTS):
                step, total = slice(start, start + STEP_ELEMENTS), None
                for term, bits, dtype in zip(self._terms, held, dtypes, strict=True):
                    values = (
                        decode_pairs(bits[step], "sum" if total is None else "term")
                        if in_pairs
                        else decode(bits[step], dtype)
                    )
                    if term.weight != 1:
                        values *= np.float32(term.weight)
                    total = values if total is None else np.add(total, values, out=total)
                assert total is not None
                total /= self._total
                if in_pairs:
                    encode_pairs(total, out[step], name)
                else:
                    encode(total, wanted, out[step], name)

    def _common(self, name: str, held: Sequence[np.ndarray]) -> np.ndarray:
        for term, bits in zip(self._terms, held, strict=True):
            if not np.array_equal(bits, held[0]):
                raise BridgeError(
                    f"{name} holds {self.tensors[name].dtype} values, which have no mean, and they differ between "
                    f"{self._terms[0].origin} and {term.origin}. Average only models that began as one."
                )
        return held[0]

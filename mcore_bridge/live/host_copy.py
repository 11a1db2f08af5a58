"""The values that a piece of a tensor had at the last export of changes, and which of them are still owed."""

import numpy as np
import torch

from mcore_bridge.live.exchange_plan import Piece
from mcore_bridge.live.loading import bits_of


class HostCopy:
    """A value is owed from the moment that it differs until a call has been read to its end.

    So after an abandoned call it is sent again even if it has changed back, since a receiver may have either value.
    """

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
        self.count = values.numel()  # of the values that are owed
        self._owed: np.ndarray | None = None  # a bit for each value, unless all or none are owed

    def update(self, values: torch.Tensor) -> None:
        old, new = bits_of(self.values), bits_of(values.cpu())
        owed = (old != new).reshape(-1)
        if self.count:
            owed |= self._mask()
        count = int(np.count_nonzero(owed))
        self.count, self._owed = count, np.packbits(owed) if 0 < count < owed.size else None
        if count:
            old[...] = new

    def settle(self) -> None:
        self.count, self._owed = 0, None

    def owed_values(self) -> torch.Tensor:
        return self.values.view(-1)[torch.from_numpy(np.flatnonzero(self._mask()))]

    def owed_indices(self, piece: Piece) -> torch.Tensor:
        """Where the owed values lie in the flattened Hugging Face tensor."""
        rest = np.flatnonzero(self._mask())
        indices = np.full_like(rest, piece.target_offset)
        for packed, stride in zip(piece.packed_strides, piece.target_strides, strict=True):
            along, rest = np.divmod(rest, packed)
            indices += along * stride
        return torch.from_numpy(indices)

    def _mask(self) -> np.ndarray:
        size = self.values.numel()
        if self._owed is None:
            return np.full(size, bool(self.count))
        return np.unpackbits(self._owed, count=size).view(bool)

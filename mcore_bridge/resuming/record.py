"""What an iteration holds beside its large tensors. Each such value is stored as a tensor of torch's bytes."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.mapping.store import Store

FORMAT_VERSION, VERSION_KEY = 1, "mcore_bridge_iteration_version"  # in the common state
# Every reader of the weights passes over these names, as it does over `BRIDGES_RECORD`.
ADAPTER = "optimizer.adapter."  # before the keys of a live adapter's factors, and of what it trains whole


def random_key(rank: int) -> str:
    return f"rng_state.rank_{rank}"


@dataclass(frozen=True, kw_only=True)
class Record:
    iteration: int
    sizes: dict[str, Any]  # the number of ranks and the parallel sizes, at which alone the random state holds
    config: dict[str, Any]
    adapter: dict[str, Any] | None  # what each factor means
    base: str | None  # the checkpoint that an adapter's frozen weights came from
    algorithms: list[str] | None  # None without an optimizer
    steps: dict[str, int]  # by the key of each trained tensor
    kinds: list[str]  # of the optimizer's tensors, without the master
    loss_scale: dict[str, Any] | None
    scheduler: dict[str, Any] | None


def as_bytes(value: Any, what: str) -> torch.Tensor:
    """Refuses what could not be read back without running code."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        _parse(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise BridgeError(
            f"{what} holds more than numbers, text and tensors ({first_line(error)}). Save it yourself."
        ) from error
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def read(store: Store, name: str) -> Any:
    return _parse(store.read(name).tobytes())


def _parse(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)

"""`WeightSource`: a live model's weights, in the form in which vLLM's weight transfer asks for them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mcore_bridge.bridge import Bridge
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.ranks import world

Weights = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class ParamMeta:
    """Has the fields of vLLM's class of this name. Each owner has the whole tensor; None means every rank."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    owners: tuple[int, ...] | None
    mesh_shape: tuple[int, ...] | None
    placements: None = None


class WeightSource:
    """Has the members of vLLM's class of this name, without importing vLLM. One serves a whole training run.

    `options` are those of `Bridge.export_weights`. Making it, `iter_full` and `feed` are collective.
    """

    def __init__(self, bridge: Bridge, models: Any, **options: Any) -> None:
        if options.get("peft_format"):
            raise BridgeError(
                "An engine loads a WeightSource as the whole model, and peft_format gives only the adapter. Leave it "
                "out, and the adapter is merged in; or give the engine a folder from save_weights(peft_format=True)."
            )
        self._bridge, self._models, self._options = bridge, models, options
        owners, mesh_shape = ((0,), (1,)) if options.get("rank0_only") else (None, None)
        # Now, since describing is collective and an engine may ask on one rank alone.
        described = bridge.describe_weights(models, **options)
        self._metadata = [ParamMeta(name, dtype, tuple(shape), owners, mesh_shape) for name, shape, dtype in described]

    @property
    def metadata(self) -> list[ParamMeta]:
        """Every tensor, in the order of `iter_full`. It is the same on all ranks."""
        return self._metadata

    def owned_names(self, rank: int) -> list[str]:
        """The names that `iter_full` yields on `rank`."""
        return [meta.name for meta in self._metadata if rank in (meta.owners or (rank,))]

    def implements_iter_full(self) -> bool:
        return True

    def implements_iter_local(self) -> bool:
        return False

    def iter_full(self) -> Weights:
        """The weights as they are now. Every rank must call it, and read all that it owns."""
        weights = self._bridge.export_weights(self._models, **self._options)
        # A rank that owns nothing sends its share at once, since an engine may see no reason to read.
        return weights if self.owned_names(world().rank) else iter(list(weights))

    def iter_local(self) -> Weights:
        raise BridgeError(
            "A WeightSource gives whole tensors, not each rank's piece. Use vLLM's backend nccl or ipc instead."
        )

    def feed(self, load: Callable[[Weights], object]) -> None:
        """Call `load(weights)` on each rank that owns them, and keep the ranks in step whatever it does.

        If it raises on any rank, or returns before it has read every tensor, all ranks raise.
        """
        ranks, weights = world(), _Watched(self.iter_full())
        failure = None
        if self.owned_names(ranks.rank):
            try:
                load(weights)
            except Exception as error:
                failure = error
        unread = weights.finish()

        def report() -> None:
            if failure:
                raise failure
            if unread:
                raise BridgeError(
                    f"On rank {ranks.rank} the engine left {len(unread)} of {len(self._metadata)} tensors unread, from "
                    f"{unread[0]} on, so it has old weights. The function given to feed must read them all before it "
                    "returns."
                )

        ranks.on_all(report)


class _Watched:
    """An export in an engine's hands, which tells the export's errors from the engine's."""

    def __init__(self, export: Weights) -> None:
        # The export makes its checks before its first tensor. If one fails, the engine is still untouched.
        self._rest = itertools.chain(list(itertools.islice(export, 1)), export)
        self._error: Exception | None = None

    def __iter__(self) -> Weights:
        return self

    def __next__(self) -> tuple[str, torch.Tensor]:
        try:
            return next(self._rest)
        except StopIteration:
            raise
        except Exception as error:
            self._error = error
            raise

    def finish(self) -> list[str]:
        """Reads to the end, and returns the names that were left."""
        if self._error:  # Perhaps on this rank alone, so it must not wait for the others.
            raise self._error
        return [name for name, _ in self._rest]

"""The processes of a torchrun job. Nothing here imports Megatron, which sharing a file conversion does not need."""

import itertools
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from mcore_bridge.errors import BridgeError, LostRank
from mcore_bridge.transfer.ranks import Ranks, under_torchrun

Value = TypeVar("Value")

# A rank may wait for another's terabyte. One that dies closes its sockets, and that is noticed at once.
_PATIENCE = timedelta(hours=24)
_joins = itertools.count()
_control_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def join_world(use_gpu: bool = True) -> None:
    """Under torchrun, join its ranks. Otherwise be a world of one, which needs no network."""
    if dist.is_initialized():
        return
    backend = "gloo"
    if use_gpu and torch.cuda.is_available():
        # A launcher may show each rank only its own GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        backend = "nccl"
    if under_torchrun():
        # torchrun's store outlives a group, and a later one would find this one's addresses under the same keys.
        store, rank, size = next(dist.rendezvous("env://"))
        own = dist.PrefixStore(f"mcore-bridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_joins)}", store)
        dist.init_process_group(backend, store=own, rank=rank, world_size=size)
        if backend == "nccl":
            _require_own_gpus()
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _require_own_gpus() -> None:
    """NCCL refuses two ranks on one GPU, but only at their first collective, and not in plain words."""
    card = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    places = world().gather((socket.gethostname(), card))
    for host in dict.fromkeys(host for host, _ in places):
        cards = [card for own, card in places if own == host]
        if len(set(cards)) < len(cards):
            dist.destroy_process_group()
            raise BridgeError(
                f"{host} runs {len(cards)} ranks on {len(set(cards))} GPU(s), and NCCL needs a GPU for each rank. "
                f"Start it with --nproc-per-node {len(set(cards))} and parallel sizes that fit. A conversion or "
                'a check can also run on the CPU, with CUDA_VISIBLE_DEVICES="".'
            )


def world() -> Ranks:
    return TorchRanks() if dist.is_initialized() and dist.get_world_size() > 1 else Ranks()


@contextmanager
def joined_world(use_gpu: bool) -> Iterator[Ranks]:
    own = not dist.is_initialized()
    join_world(use_gpu)
    try:
        yield world()
    finally:
        if own:
            dist.destroy_process_group()


class TorchRanks(Ranks):
    """The ranks of a torch process group. Talks over gloo, so that waiting never trips NCCL's watchdog."""

    shared_error: Exception | None = None  # the last one that any instance raised on every rank

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if dist.group.WORLD not in _control_groups:
            _control_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._group = _control_groups[dist.group.WORLD]

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        with _naming_a_lost_rank():
            dist.all_gather_object(values, value, self._group)
        return values

    def add_up(self, numbers: Any) -> None:
        with _naming_a_lost_rank():
            dist.all_reduce(torch.from_numpy(numbers), group=self._group)

    def each(self, work: Callable[[], Value]) -> list[Value]:
        result: Any = None
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        outcomes = self.gather((result, failure and _portable(failure)))
        for rank, (_, reported) in enumerate(outcomes):
            if reported is not None:
                TorchRanks.shared_error = failure if failure and rank == self.rank else reported
                raise TorchRanks.shared_error
        return [value for value, _ in outcomes]


@contextmanager
def _naming_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank(
            "Another rank has ended or cannot be reached. Its own log tells why; one that was killed leaves none."
        ) from error


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")

"""The processes that share a job."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


def under_torchrun() -> bool:
    """Whether the job has other ranks. Some clusters set WORLD_SIZE for every process of a pod, but not LOCAL_RANK."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ


class Ranks:
    """A single process. `modeling.ranks.TorchRanks` is the same for many."""

    rank = 0
    size = 1

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def add_up(self, numbers: Any) -> None:
        """Replace a numpy array of integers with its sum over the ranks."""

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """Every rank's result. If any rank fails all raise, so that none is left waiting."""
        return [work()]

    def on_all(self, work: Callable[[], Value]) -> Value:
        """Run a function on every rank, and return this rank's result. An error on one is raised on all."""
        results: list[Value] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], Value]) -> Value:
        """Run a function on rank 0 alone, and return its result on every rank."""
        return self.each(lambda: [work()] if self.rank == 0 else [])[0][0]

    def raise_on_all(self, error: Exception) -> None:
        """Raise an error that every rank has found, so that it is told once."""

        def fail() -> None:
            raise error

        self.each(fail)

"""The processes that share a job."""

import os
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def under_torchrun() -> bool:
    """With other ranks. Some clusters set WORLD_SIZE for every process of a pod, but not LOCAL_RANK."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ


class Ranks:
    """A single process. `modeling.ranks.TorchRanks` is the same for many."""

    rank = 0
    size = 1

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """Every rank's result. If any rank fails all raise, so that none is left waiting."""
        return [work()]

    def own(self, work: Callable[[], Value]) -> Value:
        """As `each`, for a result that stays on its rank."""
        results: list[Value] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], Value]) -> Value:
        """Rank 0's result, on every rank."""
        return self.each(lambda: [work()] if self.rank == 0 else [])[0][0]

    def raise_on_all(self, error: Exception) -> None:
        """For an error that every rank has found, so that it is told once."""

        def fail() -> None:
            raise error

        self.each(fail)

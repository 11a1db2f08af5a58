"""The ranks that share a command: torchrun's, or this process alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from mcore_bridge.transfer.ranks import Ranks, under_torchrun


@contextmanager
def job_ranks(needs_model: bool) -> Iterator[Ranks]:
    """The ranks that share a job.

    Only a job that builds a model uses the GPUs, so a plain copy may have more ranks than those.
    """
    if not under_torchrun():
        yield Ranks()
        return
    from mcore_bridge.modeling.ranks import joined_world  # A single process is spared torch.

    with joined_world(use_gpu=needs_model) as ranks:
        yield ranks

"""`WeightSource` on real ranks. Whatever an engine does, all ranks must end alike, or the case hangs."""

import itertools
from pathlib import Path

import pytest
import torch.distributed as dist

from mcore_bridge import WeightSource
from tests.support.models import assert_same_bits, read_tensors
from tests.workers.live import loaded
from tests.workers.live_refusals import refused_alike


def stays_in_step(source, options, rank0_only):
    bridge, models = loaded(source, **options)
    weights = WeightSource(bridge, models, dtype="bfloat16", rank0_only=rank0_only, bucket_size=4096)
    rank, culprit, expected = dist.get_rank(), 0 if rank0_only else 1, read_tensors(Path(source))
    owned = weights.owned_names(rank)
    assert sorted(owned) == ([] if rank0_only and rank else sorted(expected))

    def stops(tensors):
        list(itertools.islice(tensors, 3 if rank == culprit else None))

    def fails(tensors):
        stops(tensors)
        if rank == culprit:
            raise KeyError("the engine's own")

    refused_alike(lambda: weights.feed(stops), f"On rank {culprit} the engine left {len(expected) - 3} of")
    with pytest.raises(KeyError, match="the engine's own"):
        weights.feed(fails)

    # As vLLM's sharded_rdt reads: only as many as it owns, and never to the end.
    assert [name for name, _ in itertools.islice(weights.iter_full(), len(owned))] == owned

    received = []
    weights.feed(lambda tensors: received.append(dict(tensors)))
    assert len(received) == bool(owned)
    for tensors in received:
        assert_same_bits(tensors, expected)

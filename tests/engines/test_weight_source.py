"""`WeightSource`, without an engine."""

import itertools
from contextlib import suppress

import pytest
import torch

from mcore_bridge import Bridge, BridgeError, WeightSource
from mcore_bridge.live import fp8
from tests.support.cases import EP2, PP2, Case, Tiny
from tests.support.models import assert_same_bits, read_tensors


@pytest.fixture
def live(tiny, one_rank):
    bridge = Bridge.from_pretrained(tiny("qwen3_moe"))
    models = bridge.build_model()
    bridge.load_weights(models, tiny("qwen3_moe"))
    return bridge, models


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"rank0_only": True}, {"fused_experts": True}], ids=str)
def test_it_yields_what_it_declares(live, options):
    source = WeightSource(*live, **options)
    tensors = list(source.iter_full())
    assert [(m.name, m.dtype, m.shape) for m in source.metadata] == [(n, t.dtype, t.shape) for n, t in tensors]
    assert_same_bits(dict(tensors), dict(live[0].export_weights(live[1], **options)))
    assert source.owned_names(0) == [name for name, _ in tensors]
    assert source.owned_names(1) == ([] if "rank0_only" in options else source.owned_names(0))


def test_each_pass_has_the_weights_of_its_time(live, tiny):
    source, expected, received = WeightSource(*live), read_tensors(tiny("qwen3_moe")), {}
    for _ in range(2):
        source.feed(received.update)
        assert_same_bits(received, expected)
        live[1][0].decoder.final_layernorm.weight.data *= 2
        expected["model.norm.weight"] *= 2


def test_an_engine_must_read_every_tensor(live):
    source = WeightSource(*live)
    count, last = len(source.metadata), source.metadata[-1].name
    source.feed(lambda weights: list(itertools.islice(weights, count)))
    with pytest.raises(BridgeError, match=f"left 1 of {count} tensors unread, from {last} on"):
        source.feed(lambda weights: list(itertools.islice(weights, count - 1)))
    with pytest.raises(BridgeError, match=f"left {count} of {count}"):
        source.feed(lambda weights: None)


def test_a_refused_export_leaves_the_engine_untouched(live):
    source, calls = WeightSource(*live, dtype="float16"), []
    live[1][0].decoder.final_layernorm.weight.data[0] = 7e4
    with pytest.raises(BridgeError, match="too large for float16"):
        source.feed(calls.append)
    assert not calls


def test_an_engine_cannot_swallow_a_failure_of_the_export(live, monkeypatch):
    def runs_out(tensors, chosen):
        yield next(tensors)
        raise torch.OutOfMemoryError

    def swallows(weights):
        with suppress(torch.OutOfMemoryError):
            list(weights)

    source = WeightSource(*live, quant_method="fp8")
    monkeypatch.setattr(fp8, "quantised", runs_out)
    with pytest.raises(torch.OutOfMemoryError):
        source.feed(swallows)


def test_refusals(live):
    with pytest.raises(BridgeError, match="only the adapter"):
        WeightSource(*live, peft_format=True)
    with pytest.raises(BridgeError, match="nccl or ipc"):
        WeightSource(*live).iter_local()


@pytest.mark.parametrize(
    "case",
    [
        Case("ep2", "rollouts.stays_in_step", 2, source=Tiny("qwen3_moe"), options=EP2, rank0_only=False),
        Case("pp2-rank0-only", "rollouts.stays_in_step", 2, source=Tiny("qwen3"), options=PP2, rank0_only=True),
    ],
)
def test_the_ranks_stay_in_step(launched, case):
    launched(case)

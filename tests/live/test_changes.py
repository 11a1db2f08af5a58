"""`export_changes` gives exactly what differs between two whole exports."""

import gc
import weakref

import pytest
import torch

from mcore_bridge import BridgeError
from mcore_bridge.live import changes
from tests.support.blocks import architecture_of, has_stages, has_tensor_parallelism
from tests.support.cases import EP2, ETP1, PP2, TP2, VPP2, Case, Tiny
from tests.support.manual import example
from tests.support.models import FAMILY_VARIANTS, assert_same_bits, each_family, load_model, parallel_sizes, sampled
from tests.workers import changes as worker
from tests.workers.changes import Receiver, apply, nudge
from tests.workers.exports import loaded

pytestmark = pytest.mark.usefixtures("one_rank")

SIZES = {"tp2": TP2, "pp2": PP2, "ep2": EP2, "dp2": {}}
# Offsets, copies, a tied head, and transposed, interleaved and stacked experts.
IN_CI = {
    "tp2": ("qwen3_5_moe", "gpt2", "gpt_oss"),
    "pp2": ("granitemoe", "deepseek_v3-mtp"),
    "ep2": ("qwen3_vl_moe", "minimax_m2"),
    "dp2": ("gemma2",),
}
MOE = Tiny("qwen3_moe")


def split(variant, name):
    arguments = {"source": Tiny(variant), "options": parallel_sizes(variant, **SIZES[name])}
    return Case(
        f"{variant}-{name}", "changes.follows_in_each_form", 2, exhaustive=variant not in IN_CI[name], **arguments
    )


CASES = [
    *(
        split(variant, name)
        for variant, left_out in each_family()
        for name in SIZES
        if not left_out
        and (name != "ep2" or architecture_of(Tiny(variant)).moe)
        and (name != "pp2" or has_stages(variant))
        and (name != "tp2" or has_tensor_parallelism(variant))
    ),
    Case("tp2-replicas", "changes.follows_in_each_form", 4, exhaustive=True, source=MOE, options=TP2 | EP2 | ETP1),
    Case("vpp2", "changes.follows", 2, source=Tiny("qwen2"), options=PP2 | VPP2),
    Case("adapter", "changes.follows_an_adapter", 2, source=MOE, options=TP2),
    Case("abandoned", "changes.sends_again_what_was_not_read", 2, source=Tiny("llama"), options=TP2),
    Case(
        "abandoned-by-0", "changes.sends_again_what_was_not_read", 2, source=Tiny("llama"), options={}, rank0_only=True
    ),
    Case("from-scratch", "changes.starts_again_if_any_rank_asks", 2, source=Tiny("llama")),
    Case("replicas", "changes.replicas_share_the_copy", 2, source=Tiny("llama")),
]


@pytest.mark.parametrize("case", CASES)
def test_on_ranks(launched, case):
    launched(case)


@pytest.mark.parametrize("variant", sampled([*FAMILY_VARIANTS, "deepseek_v3-mtp"]))
def test_each_family(tiny, variant):
    worker.follows(tiny(variant), {})


def test_the_manuals_examples(tiny):
    bridge, models = loaded(tiny("mixtral"), torch_dtype="float32")
    names = {"bridge": bridge, "models": models, "hf_model": load_model(tiny("mixtral")), "weights": {}}
    for seed in (1, 2):
        nudge(models, seed)
        exec(example("docs/exports.md", "export_changes"), names)
        assert_same_bits(names["weights"], dict(bridge.export_weights(models)))
    exec(example("docs/exports.md", "hf_model"), names)
    assert_same_bits(dict(names["hf_model"].state_dict()), names["weights"])


def test_a_cast_hides_what_it_rounds_away(tiny):
    bridge, models = loaded(tiny("qwen3_next"), torch_dtype="float32")
    receiver = Receiver(bridge, models, dtype="bfloat16")
    receiver.sync()
    nudge(models, 1, only="linear_fc")
    assert receiver.sync() == (0, 0)
    for parameter in models[0].parameters():
        parameter.data.mul_(1.0022)
    assert receiver.sync()[0] > 10


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_merged_adapter(tiny, dtype):
    worker.follows_an_adapter(tiny("qwen3_moe"), {}, dtype)


def test_an_abandoned_call_does_not_count(tiny):
    worker.sends_again_what_was_not_read(tiny("llama"), {})


def test_a_call_that_was_overtaken_is_refused(tiny):
    worker.refuses_a_call_that_was_overtaken(tiny("llama"), {})


def test_bits_are_compared_and_not_numbers(tiny):
    bridge, models = loaded(tiny("llama"))
    receiver, row = Receiver(bridge, models), models[0].output_layer.weight.data[0]
    row[:3] = torch.tensor([0.0, torch.nan, torch.nan])
    receiver.sync()
    assert receiver.sync() == (0, 0)
    row[0] = -0.0
    row.view(torch.int16)[2] ^= 1
    assert receiver.sync() == (1, 0)
    models[0].output_layer.weight.data[203:] = 1  # padding
    assert receiver.sync() == (0, 0)


def test_indices_that_int32_cannot_hold(tiny, monkeypatch):
    monkeypatch.setattr(changes, "INT32_VALUES", 10)
    receiver = Receiver(*loaded(tiny("llama")))
    receiver.sync(torch.int64)
    nudge(receiver.models, 1, 0.2)
    assert all(receiver.sync(torch.int64))


@pytest.mark.parametrize("other", [{"dtype": "float16"}, {"fused_experts": True}, {"rank0_only": True}], ids=str)
def test_other_options_start_again(tiny, other):
    bridge, models = loaded(tiny("mixtral"))
    for options in ({}, other, {}):
        assert Receiver(bridge, models, **options).sync()[1] > 20


def test_a_call_has_the_weights_of_its_start_and_yields_copies(tiny):
    receiver = Receiver(*loaded(tiny("llama")))
    before, call = receiver.export(), receiver.call(bucket_size=512)
    found = [next(call)]
    nudge(receiver.models, 1)
    found += call
    assert_same_bits(apply(receiver.state, found), before)
    for *_, values in found:
        values.zero_()
    assert receiver.sync()[0] > 10


def test_a_refused_call_loses_nothing(tiny):
    bridge, models = loaded(tiny("llama"))
    receiver, weight = Receiver(bridge, models, dtype="float16"), models[0].output_layer.weight.data
    receiver.sync()
    nudge(models, 1)
    weight[0, 0] = 1e6
    with pytest.raises(BridgeError, match="too large for float16"):
        next(receiver.call())
    weight[0, 0] = 1
    assert receiver.sync()[0] > 10


def test_the_copy_goes_with_its_model(tiny):
    bridge, models = loaded(tiny("llama"))
    list(bridge.export_changes(models))
    baseline = weakref.ref(changes._baselines[models[0]])
    del models
    gc.collect()
    assert baseline() is None

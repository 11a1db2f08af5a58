"""The state of Transformer Engine's modules and its fused Adam, and that of Megatron-FSDP."""

import pytest
import torch

from mcore_bridge.modeling.engine import engine_obstacle
from mcore_bridge.training import load_optimizer_state
from tests.gpu.cards import needs_cards
from tests.support.cases import EP2, TP2, Case, Tiny, needs_megatron_lm, out
from tests.support.models import load_model

pytestmark = [needs_cards(2), pytest.mark.skipif(bool(engine_obstacle()), reason="needs Transformer Engine")]

DENSE, MOE = Tiny("qwen2"), Tiny("qwen3_moe")
UNTOUCHED = {"weights": False, "lr": 1e-6}  # All norms stay 1, so only the order of the modules tells them apart.


@pytest.mark.parametrize(
    "case",
    [
        Case(name, "carrying.saves_both_ways", 2, source=model, out=out, options=options, **more)
        for name, model, options, more in (("moe-ep2", MOE, EP2, {}), ("untouched", Tiny("qwen3"), {}, UNTOUCHED))
    ],
)
def test_the_buckets_have_the_live_optimizers_state(cli, launched, tiny, case):
    saved = launched(case)
    cli.ok("verify", saved / "theirs", saved / "ours", "--model", tiny(case.model.variant), "--optimizer_state")


@pytest.mark.parametrize(
    "case", [Case("moe", "carrying.from_fsdp_through_megatron_and_back", 2, source=MOE, out=out, exhaustive=True)]
)
def test_a_run_goes_from_fsdp_through_the_fused_adam_and_back(launched, case):
    launched(case)


@needs_megatron_lm
@pytest.mark.parametrize(
    "case",
    [
        Case(name, "megatron_lm.saves_with_megatron_fsdp", 2, source=model, out=out, options=options)
        for name, model, options in (("dense", DENSE, {}), ("dense-tp2", DENSE, TP2), ("moe-ep2", MOE, EP2))
    ],
)
def test_a_run_of_megatron_fsdp_goes_on_in_torch(cli, launched, tmp_path, case):
    from tests.workers.carrying import Plain, assert_goes_on

    saved = launched(case)
    assert cli.ok("inspect", saved / "run", "--json").json["format"] == "fsdp_dtensor"
    cli.ok("convert", saved / "run", hf := tmp_path / "hf", "--optimizer_state")
    carried = Plain(load_model(hf), lr=1.0)
    load_optimizer_state(carried.optimizer, carried.model, hf)
    # Megatron-FSDP saves only a run that computes in 16 bits.
    assert_goes_on(carried.steps(), torch.load(saved / "losses.pt"), Plain(load_model(hf)).steps(), within=5e-3)

"""Faults of other converters that no other test would show."""

import pytest

from tests.support.cases import Case, Tiny, out

pytestmark = pytest.mark.oracle

FUSED = Tiny("granitemoe")
CASES = {
    "indexes_every_stage": {"source": Tiny("llama")},
    # The experts are large against the archives around them.
    "saves_each_expert_once": {"source": Tiny("qwen3_moe", moe_intermediate_size=1024)},
    "splits_fused_experts": {"source": FUSED, "reference": FUSED.reference},
}


@pytest.mark.parametrize("case", [Case(name, f"known_faults.{name}", 2, out=out, **CASES[name]) for name in CASES])
def test_on_two_ranks(launched, case):
    launched(case)

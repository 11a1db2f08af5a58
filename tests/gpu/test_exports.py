"""Fused experts, batches and changes, from the parameters and the buffers that a GPU has."""

import pytest

from tests.gpu.cards import needs_cards
from tests.support.cases import EP2, TP2, Case, Tiny

MOE = Tiny("qwen3_moe")
CASES = [
    Case("changes", "changes.follows_in_each_form", 1, source=Tiny("qwen3_next"), options={}),
    Case("changes-of-an-adapter", "changes.follows_an_adapter", 1, source=MOE, options={}),
    Case("changes-tp2", "changes.follows_in_each_form", 2, source=MOE, options=TP2),
    Case("fused-ep2", "exports.fills_transformers_modules", 2, source=MOE, options=EP2),
    Case("forms-ep2", "exports.has_forms_that_agree", 2, source=Tiny("deepseek_v3"), options=EP2),
]


@pytest.mark.parametrize("case", [pytest.param(case, marks=needs_cards(case.ranks)) for case in CASES])
def test_exports(launched, case):
    launched(case)

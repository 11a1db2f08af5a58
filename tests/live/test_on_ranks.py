"""A live model's masks, overflows and failed saves on several ranks."""

import pytest

from tests.support.cases import PP2, TP2, Case, Tiny, out

pytestmark = pytest.mark.oracle

PACKED = {
    "gemma2-tp2": ("gemma2", TP2),
    "gemma2-tp2-sequence-parallel": ("gemma2", TP2 | {"sequence_parallel": True}),
    "gpt_oss-pp2": ("gpt_oss", PP2),
    "deepseek_v3-tp2": ("deepseek_v3", TP2),
    "gpt2-pp2": ("gpt2", PP2),
}
CASES = [
    *(
        Case(f"packed-{name}", "live_refusals.keeps_documents_apart", 2, source=Tiny(variant), options=options)
        for name, (variant, options) in PACKED.items()
    ),
    *(
        Case(name, f"live_refusals.{function}", 2, source=Tiny("llama"), out=out, options=options)
        for name, function, options in (
            ("overflow-tp2", "refuses_an_overflow_on_one_rank", TP2),
            ("overflow-pp2", "refuses_an_overflow_on_one_rank", PP2),
            ("failing-disk-tp2", "survives_a_failing_disk", TP2),
        )
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(launched, case):
    launched(case)

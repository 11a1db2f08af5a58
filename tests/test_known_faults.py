"""Faults of other converters that no other test would show."""

import pytest

from tests.support.models import read_tensors
from tests.support.torchrun import Cases

pytestmark = pytest.mark.oracle

CASES = ["indexes_every_stage", "saves_each_expert_once", "splits_fused_experts"]


@pytest.fixture(scope="module")
def on_two(tiny, reference, tmp_path_factory):
    folder, fused = tmp_path_factory.mktemp("known"), tiny("granitemoe")
    assert any(tensor.dim() == 3 for tensor in read_tensors(fused).values())
    arguments = (
        {"source": tiny("llama")},
        {"source": tiny("qwen3_moe", moe_intermediate_size=1024)},  # Large against the archives around them.
        {"source": fused, "reference": reference(fused)},
    )
    cases = {name: (name, given | {"out": folder / name}) for name, given in zip(CASES, arguments, strict=True)}
    return Cases("known_faults", 2, cases, folder)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(on_two, case):
    on_two.check(case)

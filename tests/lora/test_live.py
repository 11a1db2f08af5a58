import pytest
import torch

from tests.support.adapters import ATTENTION, EXPERTS, save_adapter
from tests.support.cases import EP2, ETP1, PP2, TP2, Case, Tiny, out

pytestmark = pytest.mark.oracle

ADAPTERS = {
    "dense": (
        "llama-biases",
        {
            "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
            "rank_pattern": {"v_proj": 2},
            "modules_to_save": ["lm_head"],
        },
    ),
    "one-group": ("qwen3-one-group", {"target_modules": ATTENTION}),
    "moe": ("qwen3_moe", {"target_modules": ATTENTION, "target_parameters": [*EXPERTS, "gate.weight"]}),
}
OUTSIDE_THE_DECODER = {
    "mtp": (
        "glm4_moe-mtp",
        {"target_modules": ["o_proj"], "target_parameters": EXPERTS, "modules_to_save": ["lm_head"]},
    ),
    "vision": ("qwen2_5_vl", {"target_modules": ["o_proj", "up_proj", "qkv"]}),
}
# The number of ranks, the adapter and the options.
RUNS = {
    "dense": (1, "dense", {}),
    "moe": (1, "moe", {}),
    "one-group": (1, "one-group", {}),
    "one-group-tp2": (2, "one-group", TP2),
    "dense-tp2": (2, "dense", TP2),
    "dense-tp2-sequence-parallel": (2, "dense", TP2 | {"sequence_parallel": True}),
    "dense-pp2": (2, "dense", PP2),
    "moe-tp2": (2, "moe", TP2),
    "moe-tp2-ep2-etp1": (2, "moe", TP2 | EP2 | ETP1),
    "moe-ep2-sequential-experts": (2, "moe", EP2 | {"moe_grouped_gemm": False}),
    "moe-tp2-ep2-etp2": (4, "moe", TP2 | EP2),
}


def adapted(name, function, ranks, variant, settings, options):
    """A case that starts from a model and an adapter that peft made for it."""
    source = Tiny(variant, dtype=torch.float32)

    def adapter(stage):
        return save_adapter(stage.folder / "start", source(stage), **settings)

    return Case(name, f"live_lora.{function}", ranks, source=source, adapter=adapter, out=out, options=options)


TRAINED = {
    name: adapted(name, "trains", ranks, *ADAPTERS[adapter], options)
    for name, (ranks, adapter, options) in RUNS.items()
}
ALL_LINEAR = "llama-biases", {"target_modules": "all-linear"}
OTHERS = [
    adapted("fresh", "starts_fresh_and_takes_a_megatron_adapter", 2, *ALL_LINEAR, TP2),
    *(
        adapted(name, "adapts_layers_outside_the_decoder", 2, *adapter, TP2 | {"sequence_parallel": True})
        for name, adapter in OUTSIDE_THE_DECODER.items()
    ),
    Case("refusals", "live_lora.refuses", 2, source=Tiny("glm4_moe-mtp", dtype=torch.float32), out=out, options=TP2),
]


@pytest.mark.parametrize(
    ("sharded", "alone"),
    [pytest.param(TRAINED[name], TRAINED[adapter], id=name) for name, (ranks, adapter, _) in RUNS.items() if ranks > 1],
)
def test_every_step_has_the_gradients_of_the_run_on_one_rank(launched, sharded, alone):
    steps = (torch.load(launched(case) / "steps.pt") for case in (sharded, alone))
    torch.testing.assert_close(*steps, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", OTHERS)
def test_on_two_ranks(launched, case):
    launched(case)

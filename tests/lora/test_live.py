import pytest
import torch

from tests.support.adapters import ATTENTION, EXPERTS, save_adapter
from tests.support.torchrun import Cases

pytestmark = pytest.mark.oracle

TP2, PP2, EP2 = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
ETP1 = {"expert_tensor_parallel_size": 1}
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


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder, given, launches = tmp_path_factory.mktemp("lora"), {}, {}
    for name, (variant, settings) in ADAPTERS.items():
        source = tiny(variant, dtype=torch.float32)
        given[name] = {"source": source, "adapter": save_adapter(folder / f"{name}-start", source, **settings)}
    for ranks in (1, 2, 4):
        cases = {
            name: ("trains", given[adapter] | {"out": folder / name, "options": options})
            for name, (size, adapter, options) in RUNS.items()
            if size == ranks
        }
        if ranks == 2:
            source = given["dense"]["source"]
            adapter = save_adapter(folder / "linear", source, target_modules="all-linear")
            arguments = {"source": source, "adapter": adapter, "out": folder / "fresh", "options": TP2}
            cases["fresh"] = "starts_fresh_and_takes_a_megatron_adapter", arguments
            for name, (variant, settings) in OUTSIDE_THE_DECODER.items():
                source = tiny(variant, dtype=torch.float32)
                adapter = save_adapter(folder / f"{name}-start", source, **settings)
                arguments = {"source": source, "adapter": adapter, "out": folder / name}
                cases[name] = (
                    "adapts_layers_outside_the_decoder",
                    arguments | {"options": TP2 | {"sequence_parallel": True}},
                )
            source = tiny("glm4_moe-mtp", dtype=torch.float32)
            cases["refusals"] = "refuses", {"source": source, "out": folder / "refusals", "options": TP2}
        launches[ranks] = Cases("live_lora", ranks, cases, tmp_path_factory.mktemp("launch"))
    return folder, launches


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if run[0] > 1])
def test_every_step_has_the_gradients_of_the_run_on_one_rank(runs, name):
    (folder, launches), (ranks, adapter, _) = runs, RUNS[name]
    launches[1].check(adapter)
    launches[ranks].check(name)
    sharded, alone = (torch.load(folder / run / "steps.pt") for run in (name, adapter))
    torch.testing.assert_close(sharded, alone, rtol=1e-3, atol=1e-5)


def test_a_fresh_adapter_and_one_from_megatron_files(runs):
    runs[1][2].check("fresh")


@pytest.mark.parametrize("name", [*OUTSIDE_THE_DECODER, "refusals"])
def test_on_two_ranks(runs, name):
    runs[1][2].check(name)

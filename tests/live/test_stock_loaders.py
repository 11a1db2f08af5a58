"""What we write, in the loaders that training uses."""

import pytest
import torch

from mcore_bridge import ExportArguments, export
from tests.support.blocks import has_stages, has_tensor_parallelism
from tests.support.cases import PP2, TP2, Case, Tiny, needs_megatron_lm, out
from tests.support.models import FAMILY_VARIANTS, VARIANTS, each_family, is_sampled, parallel_sizes

pytestmark = pytest.mark.oracle

TP2_PP2 = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
TP2_EP2 = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2}
LOCAL = {"transformer_impl": "local"}
MOE = ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3-mtp"]


def stock_load(name, variant, sizes, options=LOCAL, ranks=4, exhaustive=False):
    model = Tiny(variant)
    given = {"checkpoint": model.converted(**options), "reference": model.reference, "engine_keys": not options}
    return Case(name, "stock_load.load_and_run", ranks, exhaustive=exhaustive, model=model, options=sizes, **given)


ALONE = [stock_load(name, name, {}, ranks=1, exhaustive=not is_sampled(name)) for name in FAMILY_VARIANTS]
SHARDED = [
    *(
        stock_load(f"{name}-tp2-pp2", name, parallel_sizes(name, **TP2_PP2), exhaustive=exhaustive)
        if has_stages(name)
        else stock_load(f"{name}-tp2", name, TP2, ranks=2, exhaustive=exhaustive)
        for name, exhaustive in each_family()
        if has_tensor_parallelism(name)
    ),
    stock_load("deepseek_v4-drafting-pp2", "deepseek_v4-drafting", PP2, ranks=2),
    *(stock_load(f"{name}-tp2-ep2", name, parallel_sizes(name, **TP2_EP2)) for name in MOE),
    stock_load("engine-keys-tp2-pp2", "qwen3", TP2_PP2, {}),
    stock_load("engine-keys-tp2-ep2-etp1", "qwen3_moe", TP2_EP2 | {"expert_tensor_parallel_size": 1}, {}),
    stock_load("numbered-tp2-ep2", "qwen3_moe", TP2_EP2, LOCAL | {"layer_keys": "numbered"}),
    stock_load("mixed-layers-tp2-pp2", "qwen3_moe-mixed", TP2_PP2),
    stock_load("a-rank-with-only-padding-tp4", "llama-attention-bias", {"tensor_model_parallel_size": 4}),
]


@pytest.mark.parametrize("case", ALONE)
def test_on_one_rank(launched, case):
    launched(case)


@pytest.mark.parametrize("case", SHARDED)
def test_megatron_cores_loader_under_torchrun(launched, case):
    launched(case)


# Stock Megatron builds these from flags alone. Each is (variant, our options, the flags to drop, those to add).
TRAINED = {
    **{name: (name, {}, [], "") for name in ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe")},
    **{name: (name, {}, [], "") for name in VARIANTS if name.startswith(("qwen2-", "qwen3-", "qwen3_moe-"))},
    **{name: (name, {}, [], "") for name in ("llama-attention-bias", "llama-linear-rope", "llama-llama3-rope")},
    **{name: (name, {}, [], "") for name in ("qwen2_moe", "glm4_moe", "dots1", "gpt_oss", "phi3", "smollm3")},
    "gpt2": ("gpt2", {}, [], ""),
    "numbered": ("qwen3_moe", {"layer_keys": "numbered"}, [], ""),
    "engine-keys": ("qwen3_moe", {"transformer_impl": "transformer_engine"}, [], "--transformer-impl local"),
    "args-compared": ("qwen3_moe", {}, ["--finetune"], ""),
    "args-restored": (
        "qwen3_moe",
        {},
        ["--num-", "--moe-", "--rotary", "--hidden", "--swiglu"],
        "--use-checkpoint-args",
    ),
}


def megatron_lm(name, variant, options, dropped, added):
    model = Tiny(variant, dtype=torch.float32)

    def flags(stage):
        printed = export(ExportArguments(model=model(stage), output_dir=out(stage), **LOCAL | options)).megatron_flags
        return " ".join([*(flag for flag in printed if not flag.startswith(tuple(dropped))), added])

    return Case(name, "megatron_lm.load_checkpoint", 1, flags=flags, reference=model.reference)


@needs_megatron_lm
@pytest.mark.parametrize("case", [megatron_lm(name, *given) for name, given in TRAINED.items()])
def test_megatron_lm_builds_the_model_from_our_flags_and_loads_it(launched, case):
    launched(case)

"""What we write, in the loaders that training uses."""

import importlib.util

import pytest
import torch

from mcore_bridge import ExportArguments, export
from tests.support.models import FAMILY_VARIANTS, VARIANTS, parallel_sizes
from tests.support.torchrun import Cases

pytestmark = pytest.mark.oracle

TP2_PP2 = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
TP2_EP2 = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2}
LOCAL = {"transformer_impl": "local"}
MOE = ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3-mtp"]

SHARDED = {
    **{f"{name}-tp2-pp2": (name, parallel_sizes(name, **TP2_PP2), LOCAL) for name in FAMILY_VARIANTS},
    **{f"{name}-tp2-ep2": (name, parallel_sizes(name, **TP2_EP2), LOCAL) for name in MOE},
    "engine-keys-tp2-pp2": ("qwen3", TP2_PP2, {}),
    "engine-keys-tp2-ep2-etp1": ("qwen3_moe", TP2_EP2 | {"expert_tensor_parallel_size": 1}, {}),
    "numbered-tp2-ep2": ("qwen3_moe", TP2_EP2, LOCAL | {"layer_keys": "numbered"}),
    "mixed-layers-tp2-pp2": ("qwen3_moe-mixed", TP2_PP2, LOCAL),
    "a-rank-with-only-padding-tp4": ("llama-attention-bias", {"tensor_model_parallel_size": 4}, LOCAL),
}


@pytest.fixture(scope="module")
def sharded(tiny, reference, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("sharded"), {}
    for name, (variant, sizes, options) in SHARDED.items():
        export(ExportArguments(model=tiny(variant), output_dir=folder / name, **options))
        arguments = {"checkpoint": folder / name, "reference": reference(tiny(variant)), "sizes": sizes}
        cases[name] = "load_and_run", arguments | {"engine_keys": not options}
    return Cases("stock_load", 4, cases, folder)


@pytest.mark.parametrize("case", SHARDED)
def test_megatron_cores_loader_under_torchrun(sharded, case):
    sharded.check(case)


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


@pytest.fixture(scope="module")
def trained(tiny, reference, tmp_path_factory):
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("needs megatron.training, which the megatron-core wheel has on Python 3.12")
    folder, cases = tmp_path_factory.mktemp("trained"), {}
    for name, (variant, options, dropped, added) in TRAINED.items():
        source = tiny(variant, dtype=torch.float32)
        flags = export(ExportArguments(model=source, output_dir=folder / name, **LOCAL | options)).megatron_flags
        kept = [flag for flag in flags if not flag.startswith(tuple(dropped))]
        cases[name] = "load_checkpoint", {"flags": " ".join([*kept, added]), "reference": reference(source)}
    return Cases("megatron_lm", 1, cases, folder)


@pytest.mark.parametrize("case", TRAINED)
def test_megatron_lm_builds_the_model_from_our_flags_and_loads_it(trained, case):
    trained.check(case)

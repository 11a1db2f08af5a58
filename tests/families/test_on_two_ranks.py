"""Every family in the live `Bridge`, in one launch."""

import pytest

from mcore_bridge import ExportArguments, export
from tests.support.models import FAMILY_VARIANTS, VARIANTS, parallel_sizes
from tests.support.torchrun import Cases

pytestmark = pytest.mark.oracle

TP2, PP2, EP2 = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
MOE = [name for name in FAMILY_VARIANTS if "num_experts_per_tok" in VARIANTS[name]]
WITH_MTP = [name for name in VARIANTS if name.endswith("-mtp")]

MATCHES = {
    **{f"{name}-tp2": (name, parallel_sizes(name, **TP2)) for name in FAMILY_VARIANTS},
    **{f"{name}-ep2": (name, EP2) for name in (*MOE, "gpt_oss-square")},
    "deepseek_v2-uneven-pp2": ("deepseek_v2", PP2 | {"num_layers_in_first_pipeline_stage": 1}),
    "deepseek_v3-mtp-pp2": ("deepseek_v3-mtp", PP2),
    "gemma3_text-pp2-vpp2": ("gemma3_text", PP2 | {"virtual_pipeline_model_parallel_size": 2}),
}
MTP = {f"{name}-by-the-paper": (name, TP2) for name in WITH_MTP} | {"mtp-by-the-paper-pp2": ("glm4_moe-mtp", PP2)}
# The families with a module of ours that tensor parallelism reaches into.
GRADIENTS = {f"{name}-gradients": (name, parallel_sizes(name, **TP2)) for name in ("olmo2", "gpt_oss")}
IMAGES = {"images-tp2-sequence-parallel": ("qwen3_vl_moe", TP2), "images-pp2": ("qwen2_5_vl", PP2)}
IMAGES |= {"images-tp2": ("idefics3", TP2)}


@pytest.fixture(scope="module")
def ran(tiny, reference, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("families"), {}
    references = {variant: reference(tiny(variant)) for variant in {variant for variant, _ in MATCHES.values()}}
    for name, (variant, sizes) in MATCHES.items():
        arguments = {"source": tiny(variant), "reference": references[variant], "out": folder / name}
        cases[name] = "matches_transformers", arguments | {"options": sizes}
    for name, (variant, sizes) in MTP.items():
        export(ExportArguments(model=tiny(variant), output_dir=folder / name))
        arguments = {"source": tiny(variant), "weights": folder / name, "options": sizes}
        cases[name] = "mtp_computes_what_the_paper_says", arguments | {"in_module": variant.startswith("qwen")}
    for name, (variant, sizes) in GRADIENTS.items():
        cases[name] = "has_transformers_gradients", {"source": tiny(variant), "options": sizes}
    for name, (variant, sizes) in IMAGES.items():
        cases[name] = "sees_images_as_transformers_does", {"source": tiny(variant), "options": sizes}
    arguments = {"source": tiny("deepseek_v3-mtp"), "out": folder / "balancing-bias"}
    cases["balancing-bias"] = "keeps_the_balancing_bias_in_a_bfloat16_model", arguments
    cases["delta-net-gradients"] = "sums_the_gradient_of_the_delta_nets_norm", {"source": tiny("qwen3_5_text")}
    return Cases("families", 2, cases, folder)


@pytest.mark.parametrize("case", [*MATCHES, *MTP, *GRADIENTS, *IMAGES, "delta-net-gradients", "balancing-bias"])
def test_on_two_ranks(ran, case):
    ran.check(case)

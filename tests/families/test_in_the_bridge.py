"""Every family in the live `Bridge`: on one rank, and split over two."""

import pytest

from tests.support.blocks import has_tensor_parallelism
from tests.support.cases import EP2, PP2, TP2, VPP2, Case, Tiny, against_transformers, out
from tests.support.models import FAMILY_VARIANTS, VARIANTS, each_family, is_sampled, parallel_sizes

pytestmark = pytest.mark.oracle

MTP = {f"{name}-by-the-paper": (name, TP2) for name in VARIANTS if name.endswith("-mtp")}
MTP |= {"mtp-by-the-paper-pp2": ("glm4_moe-mtp", PP2)}
IMAGES = {"images-tp2-sequence-parallel": ("qwen3_vl_moe", TP2), "images-pp2": ("qwen2_5_vl", PP2)}
IMAGES |= {"images-tp2": ("idefics3", TP2)}


def by_the_paper(name, variant, options):
    model = Tiny(variant)
    given = {"source": model, "weights": model.converted()}
    return Case(name, "families.mtp_computes_what_the_paper_says", 2, options=options, **given)


def gradients(variant):
    options = parallel_sizes(variant, **TP2)
    return Case(f"{variant}-gradients", "live.has_transformers_gradients", 2, source=Tiny(variant), options=options)


ALONE = [against_transformers(name, 1, name, {}, exhaustive=not is_sampled(name)) for name in FAMILY_VARIANTS]
CASES = [
    *(
        against_transformers(f"{name}-tp2", 2, name, parallel_sizes(name, **TP2), exhaustive=exhaustive)
        for name, exhaustive in each_family()
        if has_tensor_parallelism(name)
    ),
    *(
        against_transformers(f"{name}-ep2", 2, name, EP2, exhaustive=exhaustive)
        for name, exhaustive in each_family()
        if "num_experts_per_tok" in VARIANTS[name]
    ),
    against_transformers("gpt_oss-square-ep2", 2, "gpt_oss-square", EP2),
    against_transformers("deepseek_v2-uneven-pp2", 2, "deepseek_v2", PP2 | {"num_layers_in_first_pipeline_stage": 1}),
    against_transformers("deepseek_v3-mtp-pp2", 2, "deepseek_v3-mtp", PP2),
    against_transformers("gemma3_text-pp2-vpp2", 2, "gemma3_text", PP2 | VPP2),
    *(by_the_paper(name, *given) for name, given in MTP.items()),
    *map(gradients, ("olmo2", "gpt_oss")),  # They have a module of ours that tensor parallelism reaches into.
    *(
        Case(name, "families.sees_images_as_transformers_does", 2, source=Tiny(variant), options=options)
        for name, (variant, options) in IMAGES.items()
    ),
    Case("delta-net-gradients", "families.sums_the_gradient_of_the_delta_nets_norm", 2, source=Tiny("qwen3_5_text")),
    Case(
        "balancing-bias",
        "families.keeps_the_balancing_bias_in_a_bfloat16_model",
        2,
        source=Tiny("deepseek_v3-mtp"),
        out=out,
    ),
]


@pytest.mark.parametrize("case", ALONE)
def test_on_one_rank(launched, case):
    launched(case)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(launched, case):
    launched(case)

"""Optimizer state that real FSDP2, Megatron and DeepSpeed saved, and that they go on from."""

import re
from importlib.util import find_spec

import pytest

from tests.support.cases import EP2, PP2, TP2, VPP2, Case, Tiny, needs_megatron_lm, out
from tests.support.models import read_tensors

pytestmark = pytest.mark.oracle

DENSE, MOE = Tiny("qwen2"), Tiny("qwen3_moe")  # The first is tied, and has biases.
BUCKETS = {"overlap_grad_reduce": True, "bucket_size": 5000}
# From scratch and at this rate, all norms stay 1 in bfloat16. Only their order tells them apart.
UNTOUCHED = {"weights": False, "lr": 1e-6}


def layout(name, model, options, ranks=2, **settings):
    return Case(name, "carrying.saves_both_ways", ranks, source=model, out=out, options=options, **settings)


LAYOUTS = [
    layout("dp2-buckets", DENSE, {}, ddp=BUCKETS),
    layout("tied-pp2", DENSE, PP2),
    layout("vpp2", DENSE, PP2 | VPP2, exhaustive=True),
    layout("ep2", MOE, EP2),
    layout("tp2-frozen", MOE, TP2, frozen=["word_embeddings", "router"]),
    layout("untouched-dp2", Tiny("qwen3"), {}, ddp=BUCKETS, **UNTOUCHED),
    layout("untouched-pp2", Tiny("qwen3"), PP2, **UNTOUCHED),
    layout("untouched-tp2", MOE, TP2, **UNTOUCHED),
    layout("delta-net-tp2", Tiny("qwen3_5_text"), TP2),
    layout("latent-mtp-dp2", Tiny("deepseek_v3-mtp"), {}, exhaustive=True),
    layout("tp2-pp2", MOE, TP2 | PP2, 4, exhaustive=True),
    layout("fully", DENSE, TP2, sharding="fully_reshardable", exhaustive=True),
    layout("float16-optimizer", MOE, EP2, ddp={"use_distributed_optimizer": False}, exhaustive=True),
    layout("fp32-optimizer", DENSE, TP2, dtype="float32", ddp={"use_distributed_optimizer": False}),
]


@pytest.mark.parametrize("case", LAYOUTS)
def test_megatrons_save_has_the_live_optimizers_state(cli, launched, tiny, case):
    saved = launched(case)
    model = tiny(case.model.variant)
    report = cli.ok("verify", saved / "theirs", saved / "ours", "--model", model, "--optimizer_state", "--json")
    weights = read_tensors(model)
    untrained = r"e_score_correction_bias|layers\.\d+\.(embed_tokens|shared_head\.head)"  # a buffer, and MTP's copies
    untrained += r"|embed_tokens|mlp\.gate\." if "frozen" in case.arguments else ""
    trained = [name for name in weights if not re.search(untrained, name)]
    assert report.json["compared"] == len(weights) + 3 * len(trained) + 1  # and the step


@pytest.mark.parametrize(
    "case",
    [Case(m.variant, "carrying.from_fsdp_through_megatron_and_back", 2, source=m, out=out) for m in (DENSE, MOE)],
)
def test_a_run_goes_from_fsdp_through_megatron_and_back(launched, case):
    launched(case)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the mmengine extra, which has DeepSpeed")
@pytest.mark.parametrize(
    "case",
    [
        Case(
            m.variant, "carrying_zero.from_zero_through_megatron_and_back", 2, source=m, out=out, exhaustive=m is DENSE
        )
        for m in (DENSE, MOE)
    ],
)
def test_a_run_goes_from_zero_through_megatron_and_back(launched, case):
    launched(case)


@needs_megatron_lm
@pytest.mark.parametrize(
    "case",
    [
        Case(name, "megatron_lm.resumes_a_run_of_fsdp", 2, source=model, out=out, options=options)
        for name, model, options in (("dense-pp2", DENSE, PP2), ("moe-ep2", MOE, EP2))
    ],
)
def test_megatron_lm_resumes_with_the_printed_flags(launched, case):
    launched(case)

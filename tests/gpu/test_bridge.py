"""A live model with the layer spec that the machine gives it: on one card, and split over two.

CI leaves out the cases that are marked exhaustive. `tests/test_cover.py` shows that it loses no block by that.
"""

import pytest
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from mcore_bridge.modeling.engine import default_spec, engine_obstacle
from tests.gpu.cards import needs_cards
from tests.support.adapters import save_adapter
from tests.support.blocks import architecture_of, has_stages, has_tensor_parallelism
from tests.support.cases import EP2, ETP1, PP2, TP2, Case, Tiny, out, packable, thinned
from tests.support.models import COVERING, FAMILY_VARIANTS, load_model, parallel_sizes

SEQUENCE, LOCAL = {"sequence_parallel": True}, {"transformer_impl": "local"}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SPLIT = {"use_distributed_optimizer": True}
NEEDS_ENGINE = pytest.mark.skipif(bool(engine_obstacle()), reason="needs Transformer Engine")
# Megatron splits experts only with sequence parallelism, so latent attention meets its absence only without them.
DENSE_LATENT = Tiny("deepseek_v3", first_k_dense_replace=4)
# Fused attention and torch's grouped GEMM take only sizes such as these.
WIDE = Tiny("qwen3_moe", hidden_size=64, head_dim=64, moe_intermediate_size=32)
HEADS = {False: AutoModelForSequenceClassification, True: AutoModelForTokenClassification}


def case(function, model, layout, options, **arguments):
    ranks = 2 if any("parallel_size" in name for name in options) else 1
    options = parallel_sizes(model.variant, **options) if ranks > 1 else options
    name = f"{layout}-{function.partition('.')[2]}-{model.variant}"
    return Case(name, function, ranks, source=model, options=options, **arguments)


def trains(model, *how, **more):
    return case("gpu.trains", model, *how, reference=model.reference, out=out, **more)


def loads(model, *how, **more):
    def converted(stage):
        return model.converted(transformer_impl=default_spec(architecture_of(model)))(stage)

    return case("gpu.loads_our_files", model, *how, reference=model.reference, converted=converted, out=out, **more)


def adapts(model, *how, **more):
    def adapter(stage):
        base = load_model(model(stage))
        return save_adapter(stage.folder / "adapter", None, model=base, **all_projections(base))

    return case("gpu.trains_an_adapter", model, *how, adapter=adapter, out=out, **more)


def packs(model, *how, function="trains_packed", **more):
    return case(f"batches.{function}", packable(model.variant), *how, out=out, **more)


def resumes(model, *how, **more):
    return case("resuming.resumes", model, *how, out=out, **more)


def trains_new_rows(model, *how):
    return case("new_tokens.trains_new_rows", model, *how, out=out, indices=[*range(203, 300)])


def with_context_parallelism(function, variant):
    options = {"context_parallel_size": 2, "calculate_per_token_loss": True}
    return case("batches.with_context_parallelism", Tiny(variant), f"cp2-{function}", options, out=out, test=function)


def learns(model, *how, **more):
    return case("gpu.learns_in_a_plain_loop", model, *how, **more)


def never_stale(model, *how):
    return case("live.is_never_stale", model, *how, out=out, dtype="bfloat16")


def scores(per_token, *how):
    model = Tiny("qwen3_moe" if per_token else "qwen3", auto_class=HEADS[per_token], num_labels=3)
    return case("live.carries_a_head", model, *how, out=out, per_token=per_token)


def sees(variant, *how):
    return case("families.sees_images_as_transformers_does", Tiny(variant), *how, exhaustive=True)


def all_projections(model):
    """peft's settings for each linear layer of the decoder that a live adapter can have, experts included."""
    inside = {name: p for name, p in model.named_parameters() if ".layers." in name or ".h." in name}
    matrices = [name.removesuffix(".weight") for name, p in inside.items() if p.ndim == 2 and name.endswith("weight")]
    modules = [name for name in matrices if ("proj" in name or ".c_" in name) and ".in_proj" not in name]
    if model.config.model_type in ("nemotron_h", "falcon_h1"):  # peft refuses their mixers' last layer.
        modules = [name for name in modules if not name.endswith(".out_proj")]
    modules = [name for name in modules if not name.endswith(".o_a_proj")]  # DeepSeek-V4's is no plain linear layer.
    if model.config.model_type == "glm5_next":  # Megatron keeps these of its delta attention as parts of one layer.
        modules = [name for name in modules if not name.endswith((".q_proj", ".k_proj", ".v_proj"))]
    if model.config.model_type == "step3p5":  # Its adapters have the names of its own code, which transformers lacks.
        return {"target_modules": "|".join(name for name in modules if "experts" not in name)}
    experts = {name.partition(".experts.")[2] for name, p in inside.items() if ".experts." in name and p.ndim == 3}
    parameters = [f"experts.{name}" for name in sorted(experts)]
    return {"target_modules": "|".join(modules), "target_parameters": parameters or None}


KINDS = trains, loads, adapts
MODELS = [Tiny(variant) for variant in (*COVERING, "deepseek_v3")]  # The last for a latent model that is stock.
BY_TENSOR = [model for model in MODELS if has_tensor_parallelism(model.variant)]
MOE = [model for model in MODELS if architecture_of(model).moe]
OTHER_FAMILIES = [Tiny(name) for name in FAMILY_VARIANTS if name not in [model.variant for model in MODELS]]
TOWERS = ["gemma3", "gemma4", "gemma4-moe", "glm4v", "glm4v_moe", "internvl", "kimi_k25", "llama4", "mistral3"]
TOWERS += ["qwen2_vl"]
ON_ONE = [
    *(kind(model, "one", {}, exhaustive=True) for kind in KINDS for model in MODELS),
    *(trains(model, "one", {}, exhaustive=True) for model in OTHER_FAMILIES),
    *thinned(learns(model, "one", {}, supported=number % 2) for number, model in enumerate(MODELS)),
    *(learns(Tiny(variant), "compiled", {}, compiled=True, exhaustive=True) for variant in ("gpt_oss", "qwen3_next")),
    *(
        kind(WIDE, f"wide{name}", spec)
        for kind in (learns, never_stale)
        for name, spec in (("", {}), ("-local", LOCAL))
    ),
    *(packs(model, "one", {}, exhaustive=True) for model in (*MODELS, *OTHER_FAMILIES)),
    resumes(Tiny("qwen3_moe"), "one", {}, dtype="bfloat16", ddp=SPLIT),
    case("new_tokens.takes_a_stream", Tiny("qwen3_moe"), "one", {}),
    trains(Tiny("qwen3_moe"), "recomputed", {"recompute_granularity": "selective"}),
    *(scores(per_token, "one", {}) for per_token in HEADS),
    *(sees(variant, "one", {}) for variant in TOWERS),
]
ON_TWO = [
    *(kind(model, "tp2", TP2) for kind in KINDS for model in BY_TENSOR),
    *(
        kind(DENSE_LATENT, f"tp2-dense{name}", TP2 | spec)
        for kind in (trains, adapts)
        for name, spec in (("", {}), ("-local", LOCAL))
    ),
    *(
        kind(Tiny(variant), "tp2-sequence", TP2 | SEQUENCE)
        for kind in (trains, adapts)
        for variant in ("gpt2", "gemma3_text", "qwen3_5_text")
    ),
    *thinned(packs(model, "tp2", TP2) for model in BY_TENSOR),
    packs(Tiny("qwen3_moe"), "tp2", TP2, function="scores_tokens"),
    trains(Tiny("qwen3_5_text"), "tp2", TP2),
    trains(Tiny("deepseek_v3"), "tp2-local", TP2 | LOCAL),
    trains(Tiny("qwen3_moe"), "tp2-sequential-experts", TP2 | {"moe_grouped_gemm": False}),
    *(scores(per_token, "tp2", TP2) for per_token in HEADS),
    *(sees(variant, "tp2-sequence", TP2 | SEQUENCE) for variant in TOWERS),
    case("gpu.trains_as_when_whole", Tiny("deepseek_v3-mtp"), "tp2", TP2),
    case("gpu.trains_as_when_whole", Tiny("qwen4_exp_text-drafting"), "tp2", TP2, exhaustive=True),
    case("gpu.trains_as_when_whole", Tiny("glm5_next-drafting"), "tp2", TP2, exhaustive=True),
    trains(Tiny("glm5_next-drafting"), "tp2-recomputed", TP2 | RECOMPUTED, exhaustive=True),
    trains(Tiny("qwen4_exp_text-drafting"), "tp2-recomputed", TP2 | RECOMPUTED),
    *(kind(model, "ep2", EP2) for kind in KINDS for model in MOE),
    *thinned(packs(model, "ep2", EP2) for model in MOE),
    case("gpu.exports_through_the_gpu", Tiny("qwen3_moe"), "ep2", EP2),
    never_stale(WIDE, "ep2-wide", EP2),
    *(kind(Tiny("qwen3_moe"), "tp2-ep2-etp1", TP2 | EP2 | ETP1) for kind in (trains, adapts)),
    *(kind(Tiny("qwen2"), "pp2", PP2) for kind in (trains, loads)),
    *thinned(packs(model, "pp2", PP2) for model in MODELS if has_stages(model.variant)),
    trains_new_rows(Tiny("qwen2"), "pp2", PP2),
    resumes(Tiny("deepseek_v3"), "tp2-to-ep2", TP2, then=EP2, ddp=SPLIT),
    resumes(Tiny("qwen3_moe"), "pp2-to-local", PP2, then=TP2 | LOCAL),
]
CASES = [*ON_ONE, *ON_TWO]


@pytest.mark.parametrize("case", [pytest.param(case, marks=needs_cards(case.ranks)) for case in CASES])
def test_the_bridge(launched, case):
    launched(case)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(with_context_parallelism(*how), marks=[needs_cards(2), NEEDS_ENGINE])
        for how in (("trains_packed", "qwen3_moe"), ("scores_tokens", "llama"))
    ],
)
def test_context_parallelism_with_a_stand_in_for_attention(launched, case):
    launched(case)

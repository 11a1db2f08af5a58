import os

import pytest
import torch
from megatron.core import parallel_state
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.families.config import Config
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.families.registry import Model
from mcore_bridge.runtime.config import transformer_config
from mcore_bridge.runtime.experts import GroupedExperts
from mcore_bridge.runtime.live_layout import changed_settings
from tests.support.manual import example
from tests.support.models import VARIANTS, assert_same_bits, rope, tiny_config
from tests.support.torchrun import Cases

pytestmark = pytest.mark.oracle

TP2, PP2, EP2 = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
ETP1, VPP2 = {"expert_tensor_parallel_size": 1}, {"virtual_pipeline_model_parallel_size": 2}
DENSE, MOE = "qwen2", "qwen3_moe"
BOTH_ON_TWO = {
    "tp2": TP2,
    "pp2": PP2,
    "pp2-vpp2": PP2 | VPP2,
    "uneven-pp": PP2 | {"num_layers_in_first_pipeline_stage": 1},
    "pp-layout": PP2 | {"pipeline_model_parallel_layout": "Et|tt|t|L"},
    "replicas": {},
}
# The number of ranks, the model and the options.
LAYOUTS = {
    **{f"{model}-{name}": (2, model, sizes) for model in (DENSE, MOE) for name, sizes in BOTH_ON_TWO.items()},
    "dense-tp2-sequence-parallel": (2, "granite", TP2 | {"sequence_parallel": True}),
    "tp2-one-query-group": (2, "qwen3-one-group", TP2),
    "zero-biases-tp2": (2, "llama-attention-bias", TP2),
    "ep2": (2, MOE, EP2),
    "ep2-float64-router": (2, "mixtral", EP2 | {"moe_router_dtype": "fp64"}),
    "ep2-sequential-experts": (2, MOE, EP2 | {"moe_grouped_gemm": False}),
    "tp2-ep2-etp1": (2, "granitemoe", TP2 | EP2 | ETP1),
    "tp2-ep2-etp1-biases": (2, "qwen3_moe-attention-bias", TP2 | EP2 | ETP1),
    "dense-tp2-pp2": (4, DENSE, TP2 | PP2),
    "moe-tp2-pp2": (4, "qwen3_moe-mixed", TP2 | PP2),
    "tp2-ep2-etp2": (4, MOE, TP2 | EP2),
    "tp2-ep2-etp1-replicas": (4, MOE, TP2 | EP2 | ETP1),
    "dense-tp2-replicas": (4, "llama", TP2),
}
EVERYTHING = TP2 | PP2 | VPP2 | EP2
CLASSIFIERS = {False: AutoModelForSequenceClassification, True: AutoModelForTokenClassification}
OTHERS = [
    *("context-parallel", "save-checkpoint", "stock-loader", "callers-model", "errors", "own-slices", "buckets"),
    *("fresh-dense", "fresh-moe", "gradients-dense", "gradients-moe", "gradients-ep", "gradients-one-group"),
    *("reward-head", "value-head", "new-head"),
]


def layout_cases(ranks, tiny, reference, folder):
    return {
        name: (
            "matches_transformers",
            {"source": tiny(model), "reference": reference(tiny(model)), "out": folder / name, "options": sizes},
        )
        for name, (size, model, sizes) in LAYOUTS.items()
        if size == ranks
    }


@pytest.fixture(scope="module")
def on_two(tiny, reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    dense, moe = ({"source": tiny(name), "reference": reference(tiny(name))} for name in ("llama", MOE))
    other_depths = {"deeper": tiny("llama", num_hidden_layers=5), "shallower": tiny("llama", num_hidden_layers=3)}
    heads = {per_token: tiny(MOE, auto_class=auto_class, num_labels=3) for per_token, auto_class in CLASSIFIERS.items()}
    others = {
        "context-parallel": (
            "matches_transformers",
            dense | {"options": {"context_parallel_size": 2}, "computes": False},
        ),
        "save-checkpoint": ("saves_what_stock_experts_load", moe | {"options": TP2}),
        "stock-loader": ("loads_a_conversion_with_the_stock_loader", moe | {"options": EP2}),
        "callers-model": ("takes_the_callers_groups_and_model", dense),
        "errors": ("an_error_on_one_rank_is_raised_on_all", {"source": tiny("llama"), **other_depths}),
        "own-slices": ("reads_only_its_slices", {"source": tiny(MOE)}),
        "buckets": ("gathers_in_buckets_and_follows_moved_parameters", {"source": tiny(MOE)}),
        "fresh-dense": ("is_never_stale", {"source": tiny("llama-attention-bias"), "options": {}, "dtype": "float32"}),
        "fresh-moe": ("is_never_stale", {"source": tiny(MOE), "options": EP2, "dtype": "bfloat16"}),
        "gradients-dense": ("has_transformers_gradients", {"source": tiny("granite"), "options": TP2}),
        "gradients-moe": ("has_transformers_gradients", {"source": tiny(MOE), "options": TP2}),
        "gradients-ep": ("has_transformers_gradients", {"source": tiny("granitemoe"), "options": EP2}),
        "gradients-one-group": ("has_transformers_gradients", {"source": tiny("qwen3-one-group"), "options": TP2}),
        "reward-head": ("carries_a_head", {"source": heads[False], "options": TP2}),
        "value-head": ("carries_a_head", {"source": heads[True], "options": PP2, "per_token": True}),
        "new-head": ("carries_a_head", {"source": tiny(DENSE), "options": TP2, "num_labels": 1}),
    }
    assert list(others) == OTHERS
    for name, (_, arguments) in others.items():
        if not name.startswith(("callers", "own", "buckets", "gradients")):
            arguments["out"] = folder / f"out-{name}"
    return Cases("live", 2, layout_cases(2, tiny, reference, folder) | others, folder)


@pytest.fixture(scope="module")
def on_four(tiny, reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    code = example("docs/training.md", "Bridge.from_pretrained")
    manual = "runs_the_manuals_example", {"code": code, "hf_dir": tiny(MOE), "out_dir": folder / "manual"}
    return Cases("live", 4, layout_cases(4, tiny, reference, folder) | {"manual": manual}, folder)


@pytest.mark.parametrize("case", [*(name for name, layout in LAYOUTS.items() if layout[0] == 2), *OTHERS])
def test_on_two_ranks(on_two, case):
    on_two.check(case)


@pytest.mark.parametrize("case", [*(name for name, layout in LAYOUTS.items() if layout[0] == 4), "manual"])
def test_on_four_ranks(on_four, case):
    on_four.check(case)


@pytest.mark.skipif(not os.environ.get("MCORE_BRIDGE_EIGHT_RANKS"), reason="slow; set MCORE_BRIDGE_EIGHT_RANKS=1")
def test_all_sizes_together_on_eight_ranks(tiny, reference, tmp_path):
    options = {
        "etp2": (MOE, EVERYTHING),
        "etp1-replicas": (MOE, EVERYTHING | ETP1),
        "uneven": ("granitemoe", TP2 | PP2 | EP2 | {"num_layers_in_last_pipeline_stage": 1}),
        "dense-replicas": (DENSE, TP2 | PP2 | VPP2),
    }
    cases = {
        name: (
            "matches_transformers",
            {"source": tiny(model), "reference": reference(tiny(model)), "out": tmp_path / name, "options": sizes},
        )
        for name, (model, sizes) in options.items()
    }
    run = Cases("live", 8, cases, tmp_path)
    for name in cases:
        run.check(name)


def test_the_model_trains_by_its_config_and_not_by_megatrons_defaults(tiny, one_rank):
    source = tiny("mixtral", attention_dropout=0.25, router_aux_loss_coef=0.02)
    (model,) = Bridge.from_pretrained(source, moe_router_dtype="fp32").build_model(recompute_granularity="selective")
    config = model.config
    assert (config.attention_dropout, config.hidden_dropout, config.params_dtype) == (0.25, 0, torch.bfloat16)
    assert (config.moe_router_load_balancing_type, config.moe_aux_loss_coeff) == ("aux_loss", 0.02)
    assert (config.moe_router_dtype, config.recompute_granularity) == ("fp32", "selective")
    assert config.moe_grouped_gemm and not config.sequence_parallel and config.attention_backend.name == "auto"


def test_experts_run_as_two_grouped_multiplies_on_the_stored_weights(tiny, one_rank, monkeypatch):
    (model,) = Bridge.from_pretrained(tiny(MOE)).build_model()
    experts, real, seen = model.decoder.layers[0].mlp.experts, torch._grouped_mm, []
    assert isinstance(experts, GroupedExperts)
    tokens, counts = torch.randn(7, 32, dtype=torch.bfloat16), torch.tensor([3, 0, 4] + [0] * 9)
    experts(tokens, counts, torch.ones(7))
    monkeypatch.setattr(torch, "_grouped_mm", lambda a, b, offs: (seen.append(b.data_ptr()), real(a, b, offs=offs))[1])
    experts(tokens, counts, torch.ones(7))[0].square().sum().backward()
    assert seen == [experts.linear_fc1.weight.data_ptr(), experts.linear_fc2.weight.data_ptr()]
    assert experts.linear_fc1.weight.grad.flatten(1).any(1).tolist() == (counts > 0).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_model_parallel_size": 3}, "does not divide the 4 query groups. Sizes that work: 1, 2, 4"),
        ({"pipeline_model_parallel_size": 3}, "4 layers. Sizes that work: 1, 2, 4"),
        ({"expert_model_parallel_size": 5}, "12 experts. Sizes that work: 1, 2, 3, 4, 6, 12"),
        (PP2 | {"virtual_pipeline_model_parallel_size": 3}, "Sizes that work: 1, 2"),
        ({"pipeline_model_parallel_size": 3, "num_layers_in_last_pipeline_stage": 1}, "Sizes that work: 2, 4"),
        (TP2 | EP2, "Start 4 or a multiple"),
        ({"tensor_parallel_size": 2}, "not a field of TransformerConfig. Is it .*tensor"),
        ({"transformer_impl": "transformer_engine"}, "needs a GPU"),
    ],
)
def test_bad_options_are_refused_before_anything_is_built(tiny, one_rank, monkeypatch, options, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BridgeError, match=message):
        Bridge.from_pretrained(tiny(MOE), **options).build_model()
    assert not parallel_state.model_parallel_is_initialized()


def test_a_quantised_parameter_is_refused_by_name(tiny, one_rank):
    class Float8Tensor(torch.Tensor):
        pass

    bridge = Bridge.from_pretrained(tiny("llama"))
    (model,) = bridge.build_model()
    linear = model.decoder.layers[1].mlp.linear_fc1
    linear.weight = torch.nn.Parameter(linear.weight.detach().as_subclass(Float8Tensor))
    with pytest.raises(BridgeError, match=r"layers\.1\.mlp\.linear_fc1\.weight is a Float8Tensor"):
        bridge.load_weights([model], tiny("llama"))


def test_cpu_support_is_scoped_and_off_on_a_gpu(monkeypatch):
    originals = torch.cuda.current_device, torch.distributed.all_gather
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with cpu_support(), cpu_support():
        assert torch.ones(1, device=torch.cuda.current_device()).cuda().device.type == "cpu"
    assert (torch.cuda.current_device, torch.distributed.all_gather) == originals
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with cpu_support():
        assert (torch.cuda.current_device, torch.distributed.all_gather) == originals


@pytest.mark.parametrize("per_token", [False, True])
def test_a_head_converts_file_to_file(cli, tiny, tmp_path, per_token):
    source = tiny(DENSE, auto_class=CLASSIFIERS[per_token], num_labels=3)
    cli.ok("convert", source, tmp_path / "mcore", "--test_convert_precision")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", source)
    if not per_token:  # As ms-swift leaves it: the base model's config, and the labels in the arguments.
        flags = ["--model", tiny(DENSE), "--num_labels", 3, "--test_convert_precision"]
        cli.ok("convert", tmp_path / "mcore", tmp_path / "from-base", *flags)
        assert_same_bits(tmp_path / "from-base", source)


def test_a_model_that_departs_from_its_config_is_warned_of(tiny, one_rank, tmp_path):
    bridge = Bridge.from_pretrained(tiny("mixtral"))
    models = bridge.build_model(moe_router_topk=2)
    with pytest.warns(UserWarning, match="rope = .*theta=9.0"):
        bridge.load_weights(models, tiny("mixtral", **rope(9.0)))
    with pytest.warns(UserWarning, match="moe_router_topk = 2 in place of 3"):
        bridge.save_weights(models, tmp_path / "out")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_as_it_is_built_departs_in_nothing(variant):
    model = Model.from_config(Config(tiny_config(variant).to_dict(), variant))
    with cpu_support():
        assert not changed_settings(model.arch, transformer_config(model.arch, Parallel(), torch.float32, {}))


def test_interleaved_gate_and_up_rows_are_refused(tiny, one_rank):
    bridge = Bridge.from_pretrained(tiny("mixtral"))
    (model,) = bridge.build_model()
    model.config.moe_mlp_glu_interleave_size = 4  # megatron-core 0.21's, which needs Transformer Engine to act
    with pytest.raises(BridgeError, match="moe_mlp_glu_interleave_size"):
        bridge.load_weights([model], tiny("mixtral"))

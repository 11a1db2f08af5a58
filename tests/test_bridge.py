import pytest
import torch
from megatron.core import parallel_state
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.live.live_layout import changed_settings
from mcore_bridge.modeling.config import transformer_config
from mcore_bridge.modeling.experts import GroupedExperts
from mcore_bridge.registry import Model
from tests.support.cases import EP2, ETP1, PP2, TP2, VPP2, Case, Tiny, against_transformers, out
from tests.support.manual import example
from tests.support.models import VARIANTS, assert_same_bits, rope, tiny_config, tokens

pytestmark = pytest.mark.oracle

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
ON_EIGHT = {
    "tp2-pp2-vpp2-ep2": (MOE, EVERYTHING),
    "tp2-pp2-vpp2-ep2-etp1-replicas": (MOE, EVERYTHING | ETP1),
    "tp2-uneven-pp2-ep2": ("granitemoe", TP2 | PP2 | EP2 | {"num_layers_in_last_pipeline_stage": 1}),
    "dense-tp2-pp2-vpp2-replicas": (DENSE, TP2 | PP2 | VPP2),
}
CLASSIFIERS = {False: AutoModelForSequenceClassification, True: AutoModelForTokenClassification}
LLAMA, REWARD, VALUE = Tiny("llama"), *(Tiny(MOE, auto_class=kind, num_labels=3) for kind in CLASSIFIERS.values())
OTHER_DEPTHS = {"deeper": Tiny("llama", num_hidden_layers=5), "shallower": Tiny("llama", num_hidden_layers=3)}
TRAINED = {"dense": ("llama-attention-bias", {}, "float32"), "moe": (MOE, EP2, "bfloat16")}
GRADIENTS = {
    "dense": ("granite", TP2),
    "moe": (MOE, TP2),
    "ep": ("granitemoe", EP2),
    "one-group": ("qwen3-one-group", TP2),
}
MANUAL = example("docs/training.md", "bridge.build_model")
CASES = [
    *(against_transformers(name, *layout) for name, layout in LAYOUTS.items()),
    *(against_transformers(name, 8, *layout, exhaustive=True) for name, layout in ON_EIGHT.items()),
    against_transformers("last-stage-uneven", 2, "granitemoe", PP2 | {"num_layers_in_last_pipeline_stage": 1}),
    against_transformers("context-parallel", 2, "llama", {"context_parallel_size": 2}, computes=False),
    against_transformers("save-checkpoint", 2, MOE, TP2, "live.saves_what_stock_experts_load"),
    against_transformers("stock-loader", 2, MOE, EP2, "live.loads_a_conversion_with_the_stock_loader"),
    Case("callers-model", "live.takes_the_callers_groups_and_model", 2, source=LLAMA, reference=LLAMA.reference),
    Case("errors", "live.an_error_on_one_rank_is_raised_on_all", 2, source=LLAMA, out=out, **OTHER_DEPTHS),
    Case("own-slices", "live.reads_only_its_slices", 2, source=Tiny(MOE)),
    Case("buckets", "live.gathers_in_buckets_and_follows_moved_parameters", 2, source=Tiny(MOE)),
    *(
        Case(f"fresh-{name}", "live.is_never_stale", 2, source=Tiny(variant), out=out, options=sizes, dtype=dtype)
        for name, (variant, sizes, dtype) in TRAINED.items()
    ),
    *(
        Case(f"gradients-{name}", "live.has_transformers_gradients", 2, source=Tiny(variant), options=sizes)
        for name, (variant, sizes) in GRADIENTS.items()
    ),
    Case("reward-head", "live.carries_a_head", 2, source=REWARD, out=out, options=TP2),
    Case("value-head", "live.carries_a_head", 2, source=VALUE, out=out, options=PP2, per_token=True),
    Case("value-head-tp2", "live.carries_a_head", 2, source=VALUE, out=out, options=TP2, per_token=True),
    Case("new-head", "live.carries_a_head", 2, source=Tiny(DENSE), out=out, options=TP2, num_labels=1),
    Case("manual", "live.runs_the_manuals_example", 4, code=MANUAL, hf_dir=Tiny(MOE), out_dir=out),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.ranks}-ranks-{case.name}")
def test_under_torchrun(launched, case):
    launched(case)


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


@pytest.mark.parametrize("variant", ["qwen3_moe", "deepseek_v3"])
def test_recomputation_on_the_cpu_keeps_the_gradients_under_dropout(tiny, one_rank, variant):
    source, gradients = tiny(variant, attention_dropout=0.3), []
    whole_layers = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    for options in ({}, whole_layers, {"recompute_granularity": "selective"}):
        bridge = Bridge.from_pretrained(source, torch_dtype="float32", **options)
        (model,) = bridge.build_model()
        bridge.load_weights(model, source)
        with cpu_support():
            torch.manual_seed(0)
            model.train()(tokens(), None, None, labels=tokens().roll(-1, 1)).mean().backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    for recomputed in gradients[1:]:
        torch.testing.assert_close(recomputed, gradients[0])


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
    with pytest.warns(UserWarning, match=r"rope\.theta = 9, but this model has 500"):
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

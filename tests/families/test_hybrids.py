"""The Mamba families, and Megatron's hybrid model for any family. The tests of all families cover the rest."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from mcore_bridge import BridgeError
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.hybrid import with_layers_joined
from mcore_bridge.registry import Model
from tests.support import torch_dist
from tests.support.adapters import peft_logits, save_adapter
from tests.support.cases import EP2, PP2, TP2, Case, Tiny, against_transformers
from tests.support.models import assert_close, assert_same_bits, edit_json, edit_tensors, logits_of, read_json

LAYOUT = PP2 | {"pipeline_model_parallel_layout": "Ett|ttttL"}


def in_halves(variant, pattern, **more):
    function = "hybrids.saves_a_decoder_in_halves"
    return against_transformers(f"{variant}-in-halves", 2, variant, TP2, function, pattern=pattern, **more)


def through_kernels(variant, **more):
    model, function = Tiny(variant), "hybrids.computes_through_the_kernels"
    return Case(f"{variant}-kernels", function, 2, source=model, reference=model.reference, options=TP2, **more)


def gradients(variant, **more):
    given = {"source": Tiny(variant), "options": TP2 | {"moe_router_bias_update_rate": 0.0}}
    return Case(f"{variant}-gradients", "live.has_transformers_gradients", 2, **given, **more)


CASES = [
    against_transformers("both-classes", 2, "nemotron_h", LAYOUT, "hybrids.has_one_checkpoint_in_both_classes"),
    against_transformers("uneven-pp2", 2, "nemotron_h", PP2 | {"num_layers_in_first_pipeline_stage": 2}),
    against_transformers("hybrid-model-ep2", 2, "nemotron_h", EP2),
    Case("mtp", "hybrids.mtp_computes_what_the_paper_says", 2, source=Tiny("nemotron_h-latent"), options=TP2),
    through_kernels("nemotron_h"),
    through_kernels("falcon_h1"),
    through_kernels("granitemoehybrid", exhaustive=True),
    gradients("granitemoehybrid"),
    gradients("nemotron_h", exhaustive=True),
    gradients("falcon_h1-normed", exhaustive=True),
]


@pytest.mark.oracle
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(launched, case):
    launched(case)


@pytest.mark.oracle
@pytest.mark.parametrize("case", [in_halves("qwen3_moe", "*E" * 4), in_halves("glm4", "*-" * 4)])
def test_any_family_is_read_from_the_hybrid_model(cli, launched, tiny, tmp_path, case):
    saved, source = launched(case), tiny(case.model.variant, **case.model.changes)
    is_stock = case.model.variant == "qwen3_moe"  # The other's legacy file has the names of our own modules.
    for kind, flags in [("torch_dist", ["--test_convert_precision"]), *[("legacy", [])] * is_stock]:
        flags = "--model", source, "--torch_dtype", "bfloat16", "--json", *flags
        result = cli.ok("convert", saved / kind, tmp_path / kind, *flags).json
        assert "a layer each" in " ".join(result["notes"]) and not result["warnings"]
        assert_same_bits(tmp_path / kind, source)
    if is_stock:  # The args alone describe it.
        cli.ok("convert", saved / "torch_dist", tmp_path / "rebuilt")
        assert_close(logits_of(tmp_path / "rebuilt"), logits_of(source), 1e-6)


def test_a_hybrid_models_lists_are_for_its_own_layers():
    args = {"hybrid_layer_pattern": "*-|*E*E/*E", "no_rope_freq": [0, 0, 1, 0, 0, 0], "window_attn_skip_freq": 5}
    joined = with_layers_joined(args, None, "The args")
    names = ("num_layers", "moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")
    assert [joined[name] for name in names] == [3, [0, 1, 1], [0, 1, 0], [1, 1, 0]]


def test_the_published_nemotron_3_has_just_the_tensors_of_transformers(fixtures):
    values = read_json(fixtures.parent / "configs/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.json")
    ours = {
        link.far.name: link.far.shape for rule in Model.from_config(Config(values, "it")).rules for link in rule.links
    }
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values))
    saved = revert_weight_conversion(model, model.state_dict())
    assert ours == {name: tuple(tensor.shape) for name, tensor in saved.items()}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}),
        ("nemotron_h", {"mamba_hidden_act": "relu"}),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}),
        ("nemotron_h", {"use_bias": True}),
        ("nemotron_h", {"n_groups": 3}),
        ("nemotron_h", {"layers_block_type": ["mamba", "conv"]}),
        ("nemotron_h", {"num_nextn_predict_layers": 1, "mtp_layers_block_type": ["mamba", "moe"]}),
        ("granitemoehybrid", {"layer_types": ["mamba"]}),
        ("granitemoehybrid", {"mamba_proj_bias": True}),
        ("falcon_h1-normed", {"mamba_norm_before_gate": True}),
        ("falcon_h1", {"ssm_multipliers": [1.0]}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(tiny, variant, changes):
    with pytest.raises(BridgeError, match=next(iter(changes))):
        Model.from_config(Config(read_json(tiny(variant) / "config.json") | changes, "config.json"))


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"n_groups": 2, "ssm_state_size": 14}, "mamba_"),  # Every tensor keeps its shape.
        ({"layers_block_type": ["mamba", "mamba", "mlp", "attention", "mamba", "moe"]}, "M-M*ME"),
    ],
)
def test_a_config_of_another_hybrid_is_refused(cli, mcore, own, changes, saying):
    root = mcore("nemotron_h")
    torch_dist.forget_config(root)
    cli.refuses("convert", root, saying=["M-M*ME", "--model"])
    edit_json((other := own("nemotron_h")) / "config.json", **changes)
    cli.refuses("convert", root, "--model", other, saying=saying)


def test_stock_megatron_lacks_nothing_of_a_nemotron_with_mtp(cli, tiny, tmp_path):
    source = tiny("nemotron_h", num_nextn_predict_layers=1)
    assert not cli.ok("convert", source, tmp_path / "mcore", "--json").json["warnings"]


def test_the_embeddings_other_name(cli, own, tiny, tmp_path):
    name = "backbone.embeddings.weight"
    edit_tensors(folder := own("nemotron_h"), lambda own: own.update({name.replace("gs.", "g."): own.pop(name)}))
    cli.ok("convert", folder, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", tiny("nemotron_h"))


@pytest.mark.oracle
def test_swifts_name_for_the_norm_before_a_mixer(cli, tiny, tmp_path):
    cli.ok("convert", tiny("nemotron_h"), tmp_path / "swift", "--dialect", "swift", "--test_convert_precision")
    assert "decoder.layers.0.norm.weight" in torch_dist.read_tensors(tmp_path / "swift")
    assert "swift dialect" in cli.ok("convert", tmp_path / "swift", tmp_path / "back").out
    assert_same_bits(tmp_path / "back", tiny("nemotron_h"))


@pytest.mark.parametrize(
    ("variant", "modules", "parameters"),
    [
        ("nemotron_h", ["in_proj", "q_proj", "up_proj"], ["experts.up_proj", "experts.down_proj"]),
        ("granitemoehybrid", ["in_proj", "out_proj", "input_linear", "o_proj"], None),
        ("falcon_h1", ["in_proj", "k_proj", "gate_proj"], None),
    ],
)
def test_an_adapter_is_merged_or_converted(cli, tiny, tmp_path, variant, modules, parameters):
    base = tiny(variant, dtype=torch.float32)
    adapter = save_adapter(tmp_path / "all", base, target_modules=modules, target_parameters=parameters)
    cli.ok("convert", adapter, tmp_path / "merged", "--to_hf")
    assert_close(logits_of(tmp_path / "merged"), peft_logits(base, adapter))
    cli.refuses("convert", adapter, saying=["in_proj", "--merge_lora true"])
    adapter = save_adapter(tmp_path / "some", base, target_modules=modules[1:], target_parameters=parameters)
    cli.ok("convert", adapter, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--merge_lora", "false")
    assert_close(peft_logits(base, tmp_path / "back"), peft_logits(base, adapter))


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("variant", ["nemotron_h-latent", "granitemoehybrid", "falcon_h1"])
def test_through_the_model_and_a_layer_at_a_time(cli, mcore, tiny, tmp_path, variant):
    saved = mcore(variant, via="model")
    assert cli.ok("verify", tiny(variant), saved, "--logits", "--max_memory", "1MB", "--json").json["streamed"]
    cli.ok("convert", saved, tmp_path / "back", "--via", "model")
    assert_same_bits(tmp_path / "back", tiny(variant))

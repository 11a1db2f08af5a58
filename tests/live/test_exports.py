"""Fused experts, batches, and the description of an export."""

from itertools import pairwise

import pytest
import torch
from peft import LoraConfig

from mcore_bridge import BridgeError, cpu_support
from tests.support import training
from tests.support.cases import EP2, PP2, TP2, Case, Tiny
from tests.support.models import FAMILY_VARIANTS, assert_close, assert_same_bits, load_model, sampled, tokens
from tests.workers.exports import assert_forms_agree, fills_transformers_modules, loaded

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("one_rank")]

CASES = [
    Case("fused-ep2", "exports.fills_transformers_modules", 2, source=Tiny("minimax_m2"), options=EP2),
    Case("fused-tp2", "exports.fills_transformers_modules", 2, source=Tiny("qwen3_vl_moe"), options=TP2),
    Case("forms-ep2", "exports.has_forms_that_agree", 2, source=Tiny("deepseek_v3"), options=EP2),
    Case("forms-pp2", "exports.has_forms_that_agree", 2, source=Tiny("granitemoe"), options=PP2),
    Case("options-differ", "exports.refuses_options_that_differ", 2, source=Tiny("mixtral")),
]


@pytest.mark.parametrize("case", CASES)
def test_on_ranks(launched, case):
    launched(case)


@pytest.mark.parametrize("variant", sampled([*FAMILY_VARIANTS, "deepseek_v3-mtp", "qwen3_next-mtp", "gpt_oss-square"]))
def test_fused_experts_are_transformers_state_dict(tiny, variant):
    fills_transformers_modules(tiny(variant), {})


def test_a_merged_adapter_fills_transformers_modules(tiny):
    source, settings = tiny("mixtral", dtype=torch.float32), {"r": 2, "target_modules": ["q_proj"]}
    bridge, models = loaded(source)
    bridge.add_lora(models, LoraConfig(**settings, target_parameters=["experts.gate_up_proj", "experts.down_proj"]))
    for parameter in models[0].lora_factors.parameters():
        parameter.data.normal_(std=0.2)
    reference = load_model(source)
    before = reference(tokens()).logits
    reference.load_state_dict(dict(bridge.export_weights(models, fused_experts=True)))
    with cpu_support():
        assert_close(training.forward(models, tokens())[..., :203], after := reference(tokens()).logits)
    assert not torch.allclose(before, after, atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"quant_method": "fp8", "dtype": "float32"}, {"fused_experts": True}], ids=str
)
@pytest.mark.parametrize("variant", ["deepseek_v3-mtp", "qwen3_5_moe"])
def test_the_description_and_the_batches_are_the_export(tiny, variant, options):
    assert_forms_agree(*loaded(tiny(variant)), **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "k_proj"], "modules_to_save": ["lm_head"], "rank_pattern": {"k_proj": 3}},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]},
        {"target_modules": ["gate_proj", "up_proj"]},
    ],
    ids=["modules", "parameters", "gate-and-up-apart"],
)
def test_an_adapter_is_described(tiny, settings):
    bridge, models = loaded(tiny("qwen3_moe"))
    bridge.add_lora(models, LoraConfig(r=2, **settings))
    for batch in assert_forms_agree(bridge, models, 1, peft_format=True, dtype="float16"):
        assert len(batch) == (2 if "lora_" in batch[0] else 1)
    plain = dict(bridge.export_weights(models, peft_format=True))
    assert_same_bits(dict(bridge.export_weights(models, peft_format=True, fused_experts=True)), plain)
    for parameter in models[0].lora_factors.parameters():
        parameter.data.zero_()  # Factors that are equal share their rows in peft's stack.
    assert_forms_agree(bridge, models, peft_format=True)


def test_what_an_engine_needs_in_one_call_is_never_parted(tiny):
    bridge, models = loaded(tiny("deepseek_v3"))
    batches = assert_forms_agree(bridge, models, 1, quant_method="fp8")
    attention, ends = "model.layers.2.self_attn.", (".weight", ".weight_scale_inv")
    assert [attention + module + end for module in ("q_a_proj", "kv_a_proj_with_mqa") for end in ends] in batches
    assert [attention + "kv_b_proj" + end for end in ends] in batches
    assert [attention + "q_a_layernorm.weight"] in batches


def test_batches_are_as_full_as_the_size_allows(tiny):
    bridge, models = loaded(tiny("llama"))
    batches = [[tensor.nbytes for _, tensor in batch] for batch in bridge.export_batches(models, "10kB")]
    assert all(sum(batch) <= 10_000 or len(batch) == 1 for batch in batches)
    assert all(sum(batch) + following[0] > 10_000 for batch, following in pairwise(batches))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_method": "fp8", "fused_experts": True}, "Leave out one of quant_method and fused_experts"),
        ({"quant_method": "awq"}, "only to fp8, int4 or mxfp4"),
        ({"peft_format": True}, "Call add_lora first"),
        ({"fuse_experts": True}, "fuse_experts is no option of an export. Those are .*fused_experts"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"dtype": "int8"}, "choose float32"),
        ({"bucket_size": 0}, "bucket_size is 0"),
    ],
    ids=str,
)
def test_bad_options_are_refused(tiny, options, message):
    bridge, models = loaded(tiny("mixtral"))
    with pytest.raises(BridgeError, match=message):
        bridge.describe_weights(models, **options)
    with pytest.raises(BridgeError, match=message):
        next(bridge.export_batches(models, **options))

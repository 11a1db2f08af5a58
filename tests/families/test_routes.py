"""The routes that follow from a family's rules. CI takes the families whose blocks are unlike the plain decoder's."""

import pytest

from tests.support import torch_dist
from tests.support.adapters import peft_logits, save_adapter
from tests.support.blocks import architecture_of
from tests.support.cases import Tiny
from tests.support.models import (
    FAMILY_VARIANTS,
    VARIANTS,
    assert_close,
    assert_same_bits,
    beyond_ci,
    edit_json,
    load_model,
    logits_of,
)

# What "all-linear" takes, and peft then fails on or we refuse.
BEYOND_PEFT = dict.fromkeys(("nemotron_h", "falcon_h1"), ".*out_proj") | {"glm4v_moe": ".*patch_embed.proj"}
BEYOND_PEFT |= dict.fromkeys(("llama4", "llama4_text"), ".*router") | {"deepseek_v4": ".*o_a_proj"}


def each_family(*in_ci, among=FAMILY_VARIANTS):
    others = (name for name in among if name not in in_ci)
    return [*in_ci, *(beyond_ci(name) for name in others)]


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize(
    "variant",
    each_family("deepseek_v3-mtp", "gpt_oss", "qwen3_next-mtp", "gemma2", "gpt2", "qwen3_vl", "deepseek_v4-drafting"),
)
def test_the_check_a_layer_at_a_time(cli, mcore, tiny, variant):
    assert cli.ok("verify", tiny(variant), mcore(variant), "--logits", "--max_memory", "1MB", "--json").json["streamed"]


@pytest.mark.oracle
@pytest.mark.parametrize("variant", each_family("deepseek_v3-mtp", "idefics3", "deepseek_v4-drafting"))
def test_through_the_model(cli, mcore, tiny, tmp_path, variant):
    if architecture_of(Tiny(variant)).delta_net:
        cli.refuses("convert", tiny(variant), tmp_path / "out", "--via", "model", saying="--via files")
        return
    cli.ok("convert", mcore(variant, via="model"), tmp_path / "back", "--via", "model")
    assert_same_bits(tmp_path / "back", tiny(variant))


@pytest.mark.parametrize(
    ("variant", "modules"),
    [
        ("deepseek_v3", ["q_a_proj", "kv_b_proj", "o_proj"]),
        ("deepseek_v4", ["q_a_proj", "q_b_proj", "kv_proj", "gate_proj", "o_b_proj"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
        ("qwen3_next", ["q_proj", "out_proj"]),
        ("gpt2", ["c_attn", "c_proj"]),
        ("gemma4_text", ["embed_tokens_per_layer", "embed_tokens"]),
        ("qwen3_vl", ["q_proj", "qkv"]),
    ],
)
def test_a_lora_merge(cli, tiny, tmp_path, variant, modules):
    adapter = save_adapter(tmp_path / "adapter", tiny(variant), target_modules=modules)
    flags = "--adapters", adapter, "--merge_lora", "--to_hf", "--torch_dtype", "float32"
    cli.ok("export", "--model", tiny(variant), *flags, "--output_dir", tmp_path / "merged")
    assert_close(logits_of(tmp_path / "merged"), peft_logits(tiny(variant), adapter))


@pytest.mark.parametrize("variant", each_family("sarvam_moe", "gemma4_text"))
def test_an_adapter_on_all_linears_merges_as_in_peft(cli, tiny, tmp_path, variant):
    excluded = BEYOND_PEFT.get(variant)
    adapter = save_adapter(tmp_path / "adapter", tiny(variant), target_modules="all-linear", exclude_modules=excluded)
    flags = "--adapters", adapter, "--to_hf", "--torch_dtype", "float32"
    cli.ok("convert", tiny(variant), tmp_path / "merged", *flags)
    assert_close(logits_of(tmp_path / "merged"), peft_logits(tiny(variant), adapter))


@pytest.mark.parametrize("variant", each_family("sarvam_moe", "gemma4_text"))
def test_an_adapter_goes_to_megatron_and_back(cli, tiny, tmp_path, variant):
    modules = r"(?!.*_tower).*\.(layers|h)\.\d+\.(\w*att\w*|mixer)\.([qkvog]_proj|q_[ab]_proj|wqkv|wo|c_attn)"
    modules = modules.replace("[qkvog]", "o") if variant == "glm5_next" else modules  # Its delta attention has parts.
    adapter = save_adapter(tmp_path / "adapter", tiny(variant), target_modules=modules)
    alone = "--merge_lora", "false"
    cli.ok("convert", adapter, tmp_path / "mcore", "--to_mcore", "--model", tiny(variant), *alone)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--to_hf", *alone)
    assert_close(peft_logits(tiny(variant), tmp_path / "back"), peft_logits(tiny(variant), adapter))


WITH_EXPERTS = [name for name in FAMILY_VARIANTS if "num_experts_per_tok" in VARIANTS[name]]


@pytest.mark.parametrize("variant", each_family("llama4_text", "step3p5", among=WITH_EXPERTS))
def test_an_adapter_on_the_experts(cli, tiny, tmp_path, variant):
    """Llama 4's stacks are square, so that no shape tells which way peft took them."""
    base = tiny(variant, **({"intermediate_size": 32} if variant.startswith("llama4") else {}))
    stacks = {name.rpartition(".")[2] for name, p in load_model(base).named_parameters() if ".experts." in name}
    targets = [f"experts.{name}" for name in stacks if name.endswith("_proj")]
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=[], target_parameters=targets)
    expected, alone = peft_logits(base, adapter), ("--merge_lora", "false")
    cli.ok("convert", base, tmp_path / "merged", "--adapters", adapter, "--to_hf", "--torch_dtype", "float32")
    assert_close(logits_of(tmp_path / "merged"), expected)
    cli.ok("convert", adapter, tmp_path / "mcore", "--to_mcore", "--model", base, *alone)
    back = "convert", tmp_path / "mcore", tmp_path / "back", "--to_hf", *alone
    if variant == "step3p5":
        cli.refuses(*back, saying="Merge the adapter")
    else:
        cli.ok(*back)
        assert_close(peft_logits(base, tmp_path / "back"), expected)


def test_an_adapter_for_a_config_that_counts_mtp_layers_without_weights(cli, own, tmp_path):
    edit_json((base := own("deepseek_v3")) / "config.json", num_nextn_predict_layers=1)
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["q_a_proj"])
    cli.ok("convert", adapter, tmp_path / "mcore", "--to_mcore", "--model", base, "--merge_lora", "false")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "merged", "--to_hf", "--model", base, "--torch_dtype", "float32")
    assert_close(logits_of(tmp_path / "merged"), peft_logits(base, adapter))


def test_factors_of_a_convolution_are_refused(cli, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny("glm4v_moe"), target_modules=["patch_embed.proj"])
    cli.refuses("convert", tiny("glm4v_moe"), "--adapters", adapter, "--to_hf", saying="is a convolution")


@pytest.mark.parametrize(
    "variant", each_family("ministral3", "phi3-longrope", "llama-short-llama3-rope", "step3p5-mtp", among=VARIANTS)
)
def test_saved_args_agree_with_the_config_that_they_were_made_of(cli, mcore, tiny, tmp_path, variant):
    root = mcore(variant)
    torch_dist.forget_config(root)
    assert not cli.ok("convert", root, tmp_path / "back", "--model", tiny(variant), "--json").json["warnings"]
    assert_same_bits(tmp_path / "back", tiny(variant))
    # Without it, the args must not pass for those of a plainer model.
    if cli("convert", root, tmp_path / "rebuilt").code == 0:
        rounding = 1e-5 if variant == "qwen3_5_moe_text" else 1e-6  # It comes back as Qwen3-Next, whose code differs.
        assert_close(logits_of(tmp_path / "rebuilt"), logits_of(tiny(variant)), rounding)

"""The routes that follow from a family's rules, for the families whose blocks are unlike the plain decoder's."""

import pytest

from tests.support.adapters import peft_logits, save_adapter
from tests.support.models import assert_close, assert_same_bits, logits_of


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize(
    "variant", ["deepseek_v3-mtp", "gpt_oss", "qwen3_next-mtp", "gemma2", "gpt2", "qwen3_vl", "deepseek_v4-drafting"]
)
def test_the_check_a_layer_at_a_time(cli, mcore, tiny, variant):
    assert cli.ok("verify", tiny(variant), mcore(variant), "--logits", "--max_memory", "1MB", "--json").json["streamed"]


@pytest.mark.oracle
@pytest.mark.parametrize("variant", ["deepseek_v3-mtp", "idefics3", "deepseek_v4-drafting"])
def test_through_the_model(cli, mcore, tiny, tmp_path, variant):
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
        ("qwen3_vl", ["q_proj", "qkv"]),
    ],
)
def test_a_lora_merge(cli, tiny, tmp_path, variant, modules):
    adapter = save_adapter(tmp_path / "adapter", tiny(variant), target_modules=modules)
    flags = "--adapters", adapter, "--merge_lora", "--to_hf", "--torch_dtype", "float32"
    cli.ok("export", "--model", tiny(variant), *flags, "--output_dir", tmp_path / "merged")
    assert_close(logits_of(tmp_path / "merged"), peft_logits(tiny(variant), adapter))

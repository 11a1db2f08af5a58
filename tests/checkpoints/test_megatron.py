"""Where a Megatron checkpoint's config comes from, and when it is doubted."""

import shutil
import zipfile

import pytest
import torch

from tests.support import torch_dist
from tests.support.models import assert_close, assert_same_bits, edit_json, logits_of, read_json

STOCK_FIXTURES = [
    "llama_adam_tp2",
    "llama_tied_pp2",
    "qwen3_tp2_pp2",
    "qwen3_moe_legacy_grouped_ep2",
    "qwen3_moe_mcore021_tp2_ep2",
    "qwen3_moe_megatronlm021_ep2",
    "qwen3_moe_singleton_ep2",
    "qwen3_moe_tekeys_ep2",
    "qwen3_moe_tp2_ep2",
]


@pytest.mark.parametrize("name", [*STOCK_FIXTURES, "granitemoe_ep2"])
def test_fixture_with_its_model(cli, fixtures, tmp_path, name):
    model = tmp_path / "config-only"
    model.mkdir()
    shutil.copy(fixtures / name / "hf/config.json", model)
    result = cli.ok("convert", fixtures / name / "mcore", tmp_path / "hf", "--model", model, "--json").json
    assert not result["warnings"]
    assert_same_bits(tmp_path / "hf", fixtures / name / "hf")


@pytest.mark.parametrize("name", STOCK_FIXTURES)
def test_fixture_without_a_model(cli, fixtures, tmp_path, name):
    cli.ok("convert", fixtures / name / "mcore", tmp_path / "hf")
    assert_same_bits(tmp_path / "hf", fixtures / name / "hf")
    assert torch.equal(logits_of(tmp_path / "hf"), logits_of(fixtures / name / "hf"))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name", ["qwen3_moe_singleton_ep2", "qwen3_moe_tekeys_ep2", "granitemoe_ep2", "llama_adam_tp2"]
)
def test_fixture_passes_the_logits_check(cli, fixtures, name):
    cli.ok("verify", fixtures / name / "hf", fixtures / name / "mcore", "--logits")


def test_the_logits_check_reads_a_newer_versions_checkpoint(cli, fixtures):
    folder = fixtures / "qwen3_moe_megatronlm021_ep2"
    cli.ok("verify", folder / "hf", folder / "mcore", "--logits")


def test_granites_multipliers_are_asked_for(cli, fixtures, tmp_path):
    cli.refuses(
        "convert", fixtures / "granitemoe_ep2/mcore", tmp_path / "hf", saying=["residual_multiplier", "--model"]
    )


@pytest.mark.parametrize("setting", ["vocab_size", "rotary_base", "num_layers"])
def test_a_setting_that_is_not_saved_is_named(cli, mcore, setting):
    root = mcore("llama")
    torch_dist.forget_config(root)
    with torch_dist.editing_args(root) as args:
        setattr(args, setting, None)
    cli.refuses("convert", root, saying=[setting, "--model"])


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("rotary_interleaved", True),
        ("rotary_percent", 0.5),
        ("apply_layernorm_1p", True),
        ("swiglu", False),
        ("attn_logit_softcapping", 5.0),
    ],
)
def test_a_saved_setting_that_no_family_has_is_refused_even_with_a_config(cli, mcore, setting, value):
    root = mcore("llama")
    with torch_dist.editing_args(root) as args:
        setattr(args, setting, value)
    cli.refuses("convert", root, saying=f"{setting} = {value}")


def test_a_combination_that_no_family_has_is_named(cli, mcore):
    root = mcore("mixtral")
    torch_dist.forget_config(root)
    with torch_dist.editing_args(root) as args:
        args.moe_router_pre_softmax = True
    cli.refuses("convert", root, saying=["no supported family", "normalize_top_k=False"])


def test_the_number_of_groups_means_nothing_without_its_switch(cli, mcore, tiny, tmp_path):
    root = mcore("llama-multi-head")
    torch_dist.forget_config(root)
    with torch_dist.editing_args(root) as args:
        args.group_query_attention, args.num_query_groups = False, 1
    cli.ok("convert", root, tmp_path / "back")
    assert_same_bits(tmp_path / "back", tiny("llama-multi-head"))


def test_a_model_with_other_heads_and_the_same_shapes_is_refused(cli, mcore, own):
    other = own("llama")
    edit_json(other / "config.json", num_attention_heads=4, num_key_value_heads=2, head_dim=12)
    cli.refuses("convert", mcore("llama"), "--model", other, saying="heads = 4")


def test_a_model_of_another_family_is_refused(cli, mcore, tiny):
    cli.refuses("convert", mcore("qwen3"), "--model", tiny("llama"), saying="q_layernorm")


def test_a_model_with_another_rope_is_used_with_a_warning(cli, mcore, tiny, tmp_path):
    out = cli.ok("convert", mcore("llama"), tmp_path / "back", "--model", tiny("llama-linear-rope")).out
    assert "Warning" in out and "LinearScaling" in out
    assert_close(logits_of(tmp_path / "back"), logits_of(tiny("llama-linear-rope")), 0)


def test_ms_swifts_args_hold_no_model_and_its_args_file_names_one(cli, mcore, tiny, tmp_path):
    root = mcore("qwen3")
    (root / "config.json").unlink()
    with torch_dist.editing_args(root) as args:
        vars(args).clear()
        args.tensor_model_parallel_size = 1
    cli.ok("convert", root, tmp_path / "back")
    assert_same_bits(tmp_path / "back", tiny("qwen3"))
    edit_json(root / "args.json", model="/gone/for/good")
    cli.refuses("convert", root, saying=["args.json", "/gone/for/good", "--model"])


def test_the_carried_config_needs_no_base_model(cli, own, tiny, tmp_path):
    source = own("llama")
    cli.ok("convert", source, tmp_path / "mcore")
    shutil.rmtree(source)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", tiny("llama"))


def test_the_config_of_another_model_takes_the_tensors_dtype(cli, mcore, tiny, tmp_path):
    cli.ok("convert", mcore("llama", torch_dtype="float32"), tmp_path / "back", "--model", tiny("llama"))
    assert read_json(tmp_path / "back/config.json")["dtype"] == "float32"


def test_zero_biases_are_reported_and_never_dropped_once_trained(cli, tiny, tmp_path):
    bias = "decoder.layers.mlp.linear_fc2.bias"
    assert bias in cli.ok("convert", tiny("llama-attention-bias"), tmp_path / "mcore").out
    torch_dist.edit_tensors(tmp_path / "mcore", lambda tensors: tensors[bias][3, 5].fill_(0.25))
    cli.refuses("convert", tmp_path / "mcore", saying=f"{bias} is not zero")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return zipfile.ZipFile, (str(self.path), "w")


@pytest.mark.oracle
def test_not_even_megatrons_loader_gets_to_run_a_pickle(cli, mcore, tiny, tmp_path):
    root, trace = mcore("llama"), tmp_path / "ran"
    with torch_dist.editing_args(root) as args:
        args.plugin = Touches(trace)
    with torch_dist.editing_metadata(root) as metadata:
        metadata.planner_data = Touches(trace)
    cli.ok("convert", root, tmp_path / "back", "--test_convert_precision")
    assert not trace.exists()

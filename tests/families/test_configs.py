from copy import deepcopy

import pytest
from transformers import AutoConfig

from mcore_bridge import BridgeError
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.rope import Llama3Scaling, Rope, YarnScaling
from mcore_bridge.registry import FAMILIES, Model
from tests.support import torch_dist
from tests.support.models import edit_json, read_json
from tests.support.variants.sizes import LLAMA3, YARN


def architecture(config):
    return Model.from_config(Config(config, "config.json")).arch


# What transformers' defaults leave open, or set to something that is refused.
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
INDEXER |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 7}
GIVEN = {
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": {"text_config": INDEXER},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4v": {"text_config": {"hidden_size": 2048}},
    "glm4v_moe": {"text_config": {"hidden_size": 12288}},
    # Where these leave it out, the language model's own setting counts: their releases do, and have a head.
    **{name: {"tie_word_embeddings": False} for name in ("internvl", "kimi_k25")},
    "mistral3": {"tie_word_embeddings": False, "text_config": {"model_type": "mistral"}},
    "gemma4": {"vision_config": {}},
    "idefics3": {"text_config": {"model_type": "llama"}},
    "dots1": {"num_experts_per_tok": 6, "n_routed_experts": 64, "norm_topk_prob": True},
}


@pytest.mark.parametrize(
    "model_type", [name for name, family in FAMILIES.items() if not (family.runs_as or family.own_code)]
)
def test_what_a_config_leaves_out_is_as_in_transformers(model_type):
    given = GIVEN.get(model_type, {})
    full = AutoConfig.for_model(model_type, **deepcopy(given)).to_dict()
    needed = (
        "model_type",
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "intermediate_size",
        "vocab_size",
        *given,
        *given.get("text_config", ()),
    )
    text = {key: value for key, value in full.get("text_config", full).items() if key in needed}
    whole = {"model_type": model_type, "text_config": text, "vision_config": given.get("vision_config")}
    sparse = architecture(whole if "text_config" in full else text)
    complete = architecture(full)
    assert sparse == complete and sparse.max_positions == complete.max_positions


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (None, None),
        (LLAMA3 | {"original_max_position_embeddings": 32}, Llama3Scaling(32.0, 32)),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, YarnScaling(4.0, 16)),
    ],
)
def test_both_spellings_of_rope(own, cli, scaling, expected):
    folder = own("llama")
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=700, rope_scaling=scaling)
    version_4, version_5 = read_json(folder / "config.json"), AutoConfig.from_pretrained(folder).to_dict()
    assert "rope_theta" not in version_5
    assert architecture(version_4).rope == architecture(version_5).rope == Rope(700.0, expected)
    cli.ok("convert", folder, "--test_convert_precision")


@pytest.mark.parametrize(
    ("variant", "older"),
    [
        ("gemma3_text", {"rope_local_base_freq": 40, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("olmo3", {"rope_scaling": YARN}),
        ("minimax_m2", {}),
    ],
)
def test_the_older_spelling_of_a_familys_own_rope_is_read_as_in_transformers(tiny, variant, older):
    config = read_json(tiny(variant) / "config.json") | {"rope_theta": 700, **older}
    del config["rope_parameters"]
    assert architecture(config) == architecture(AutoConfig.for_model(**deepcopy(config)).to_dict())


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"n_group": 5}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("ernie4_5_moe", {"moe_norm_min": 0.9}),
        ("ernie4_5", {"rope_parameters": YARN | {"rope_theta": 500.0}}),
        ("gemma4_text-moe", {"top_k_experts": 1}),
        ("hy_v3", {"attention_bias": True}),
        ("llama4_text", {"attention_bias": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_a_familys_own_setting_that_cannot_be_followed_is_refused(tiny, variant, changes):
    with pytest.raises(BridgeError, match=next(iter(changes)).removesuffix("_parameters")):
        architecture(read_json(tiny(variant) / "config.json") | changes)


def test_a_rebuilt_config_has_both_spellings(cli, mcore, tmp_path):
    root = mcore("llama-llama3-rope")
    torch_dist.forget_config(root)
    cli.ok("convert", root, tmp_path / "back")
    config = read_json(tmp_path / "back/config.json")
    assert config["rope_scaling"] == LLAMA3 | {"original_max_position_embeddings": 8192}
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": 500000}
    assert (config["rope_theta"], config["dtype"], config["torch_dtype"]) == (500000, "bfloat16", "bfloat16")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, ["'mamba'", "nearest by name: llama, llama4. "]),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
        ({"rope_scaling": {"type": "longrope"}}, "type = 'longrope'"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"is_causal": False}, "is_causal"),
        ({"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"vocab_size": None}, "vocab_size is not given"),
        ({"vocab_size": 200}, ["model.embed_tokens.weight has shape [203, 32]", "[200, 32]"]),
        ({"num_hidden_layers": 5}, "lacks tensors that the model's config calls for: model.layers.4."),
        ({"num_hidden_layers": 3}, ["no place for: model.layers.3.", "--skip"]),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(cli, own, tmp_path, changes, named):
    folder = own("mixtral")
    edit_json(folder / "config.json", **changes)
    cli.refuses("convert", folder, saying=named)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("variant", "phrase"),
    [("granite", "multipliers of the embedding (3.0)"), ("llama-short-llama3-rope", "llama3 rope scaling")],
)
def test_the_output_says_what_stock_megatron_lacks(cli, tiny, tmp_path, variant, phrase):
    out = cli.ok("convert", tiny(variant), tmp_path / "out").out
    assert "Stock Megatron lacks" in out and phrase in out

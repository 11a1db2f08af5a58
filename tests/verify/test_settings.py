"""Configs that compute differently fail the check, and those that compute the same do not."""

import shutil

import pytest

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.differences import differing_settings
from mcore_bridge.registry import Model
from tests.support import torch_dist
from tests.support.models import VARIANTS, edit_json, edit_tensors, rope, tiny_config
from tests.support.variants.sizes import YARN

LONG = {"sliding_window": 4096, "max_position_embeddings": 32768}
NEUTRAL = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0}


def arch(variant, **changes):
    return Model.from_config(Config(tiny_config(variant, **changes).to_dict(), variant)).arch


def vision(variant, **changes):
    return arch(variant, vision_config=VARIANTS[variant]["vision_config"] | changes)


def test_the_setting_that_differs_is_named():
    def against(variant, **changes):
        return differing_settings(arch(variant), arch(variant, **changes))

    assert against("mistral", sliding_window=None) == {"window.size": (5, None), "window.layers": ((0, 1, 2, 3), None)}
    assert against("qwen2-yarn", **rope(**YARN, beta_fast=8.0)) == {"rope.scaling.beta_fast": (32, 8)}
    assert against("llama", **rope(rope_type="linear", factor=2.0)) == {
        "rope.scaling.type": (None, "LinearScaling"),
        "rope.scaling.factor": (None, 2),
    }
    assert against("glm4_moe", topk_group=1) == {"moe.routing.groups.chosen": (2, 1)}
    assert against("glm4_moe", n_shared_experts=0) == {"moe.shared": (True, False)}
    assert against("gemma2", attn_logit_softcapping=None) == {"scores.cap": (2, None)}
    assert differing_settings(arch("qwen2_5_vl"), vision("qwen2_5_vl", window_size=112)) == {
        "tower.settings.window_size": (12, 112)
    }
    # The scaling takes the model past max_position_embeddings, to where the window cuts.
    stretched = rope(**YARN) | {"max_position_embeddings": 16}
    windows = (arch("mistral", sliding_window=size, **stretched) for size in (20, 30))
    assert differing_settings(*windows) == {"window.size": (20, 30)}


@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        ("llama", "llama-tied", {}),
        ("llama", "llama-biases", {}),
        ("llama", "mistral", {"sliding_window": 64}),
        ("llama", "llama", rope(rope_type="linear", factor=1.0) | {"max_position_embeddings": 99}),
        ("llama", "llama", {"rms_norm_eps": 0.0010000000474974513, "attention_dropout": 0.1}),
        ("llama", "granite", NEUTRAL | {"attention_multiplier": 6**-0.5}),
        ("qwen2-yarn", "qwen2-yarn", rope(**YARN, attention_factor=1.138629436111989)),
        ("glm4_moe", "glm4_moe", {"num_nextn_predict_layers": 1}),
        ("qwen3_5", "qwen3_5_text", {}),
    ],
)
def test_what_computes_the_same_is_no_difference(first, second, changes):
    assert differing_settings(arch(first), arch(second, **changes)) == {}


@pytest.mark.oracle
def test_a_window_past_the_tokens_fails_the_check_and_only_warns_plain_verify(cli, own, tiny, tmp_path):
    right, wrong, root = tiny("mistral", **LONG), own("mistral", **LONG), tmp_path / "mcore"
    edit_json(wrong / "config.json", sliding_window=256)
    cli.ok("convert", wrong, root)
    sentence = f"window.size is 4096 in {right}/config.json, but 256 in {root}/config.json"
    assert sentence in cli.ok("verify", right, root).out
    (found,) = cli.ok("verify", right, root, "--json").json["config_differences"]
    assert (found["setting"], found["first"], found["second"]) == ("window.size", 4096, 256)

    outcome = cli("verify", right, root, "--logits", "--report", tmp_path / "page.html")
    assert outcome.code == 1 and "logits agree" not in outcome.out
    for text in (outcome.out, (tmp_path / "page.html").read_text()):
        assert sentence in text and "the sliding window of 4,096 tokens" in text

    outcome = cli("convert", root, tmp_path / "back", "--model", right, "--test_convert_precision", "--json")
    assert outcome.code == 1 and outcome.json["precision"]["config_differences"] == [
        {
            "setting": "window.size",
            "first": 256,
            "second": 4096,
            "first_origin": f"the args saved in {root}/iter_0000001",
            "second_origin": f"{tmp_path}/back/config.json",
        }
    ]


def test_saved_args_count_for_plain_verify(cli, mcore, tiny):
    root = mcore("llama")
    with torch_dist.editing_args(root) as args:
        args.rotary_base = 10000
    assert "rope.theta is 500 in " in cli.ok("verify", tiny("llama"), root).out


@pytest.mark.oracle
def test_a_tied_head_passes_against_an_equal_copy(cli, own, tiny):
    untied = own("llama-tied")
    edit_json(untied / "config.json", tie_word_embeddings=False)
    edit_tensors(untied, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    cli.ok("verify", tiny("llama-tied"), untied, "--logits")


def test_configs_that_no_family_reads_are_said_to_be_uncompared(cli, own, tmp_path):
    first = own("llama")
    edit_json(first / "config.json", model_type="unheard_of")
    second = shutil.copytree(first, tmp_path / "second")
    assert "not compared" not in cli.ok("verify", first, second).out
    edit_json(second / "config.json", rms_norm_eps=0.5)
    assert "What the configs compute was not compared" in cli.ok("verify", first, second).out

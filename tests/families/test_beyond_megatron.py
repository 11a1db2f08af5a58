"""A setting that only Megatron lacks stops only the jobs that have a Megatron side."""

import shutil

import peft
import pytest
import torch

from mcore_bridge import Bridge, BridgeError, Family, registry
from tests.support.models import (
    assert_close,
    assert_same_bits,
    edit_json,
    edit_tensors,
    load_model,
    logits_of,
    randomise,
    tokens,
)


def longrope(last=8.0):
    factors = {"short_factor": [1.0, 1.1], "long_factor": [2.0, last]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": 8}


def dynamic(factor=2.0):
    return {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": factor}}


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("llama", longrope(), "longrope"),
        ("llama", dynamic(), "dynamic"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("olmoe", {"clip_qkv": 1.0}, "clip_qkv"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", dynamic(), "dynamic"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_only_a_megatron_side_is_refused(cli, own, mcore, tiny, tmp_path, variant, changes, named):
    edit_json((folder := own(variant)) / "config.json", **changes)
    cli.ok("convert", folder, tmp_path / "out", "--to_hf")
    assert_same_bits(tmp_path / "out", folder)
    assert not cli.ok("verify", folder, tmp_path / "out", "--json").json["config_differences"]
    assert cli.ok("verify", folder, tiny(variant), "--json").json["config_differences"]
    assert named in cli.ok("inspect", folder, "--json").json["warnings"][0]
    cli.refuses("convert", folder, saying=named)
    cli.refuses("convert", mcore(variant), "--model", folder, saying=named)
    with pytest.raises(BridgeError, match=named):
        Bridge.from_pretrained(folder)


def test_a_merge_under_a_dynamic_rope(cli, own, tmp_path):
    edit_json((folder := own("llama", dtype=torch.float32)) / "config.json", **dynamic())
    tuned = peft.get_peft_model(load_model(folder), peft.LoraConfig(r=2, target_modules=["q_proj"])).eval()
    randomise(torch.nn.ModuleList(module for name, module in tuned.named_modules() if name.endswith("lora_B")))
    tuned.save_pretrained(tmp_path / "adapter")
    words = ("convert", folder, "--adapters", tmp_path / "adapter", "--output_dir")
    assert "dynamic rope scaling" in cli.ok(*words, tmp_path / "out", "--to_hf", "--test_convert_precision").out
    assert_close(logits_of(tmp_path / "out"), tuned(tokens()).logits.detach())
    cli.ok(*words, tmp_path / "alone", "--to_hf", "--merge_lora", "false")
    cli.refuses(*words, tmp_path / "mcore", "--to_mcore", saying="dynamic")


@pytest.mark.parametrize(
    ("variant", "ours", "theirs", "named"),
    [
        ("phi3", longrope(), longrope(9.0), "LongRope.long"),
        ("llama", longrope(), longrope(9.0), "rope.long_factor"),
        ("llama", dynamic(), dynamic(4.0), "rope.factor"),
    ],
)
def test_two_such_configs_still_differ(cli, own, tmp_path, variant, ours, theirs, named):
    edit_json((first := own(variant, head_dim=4)) / "config.json", **ours)
    edit_json((second := shutil.copytree(first, tmp_path / "second")) / "config.json", **theirs)
    outcome = cli("verify", first, second, "--logits", "--json")
    assert (outcome.code, [found["setting"] for found in outcome.json["config_differences"]]) == (1, [named])


def test_what_a_users_family_requires(cli, own, tmp_path, monkeypatch):
    class Acme(Family):
        model_type, model_class = "acme", "AcmeForCausalLM"

        def read(self, config):
            config.require("use_alibi", False)
            config.require("gate", "plain")
            assert config.get("gate", "plain") == "plain"
            if config.get("conv"):
                config.refuse("conv")
            return super().read(config)

    monkeypatch.setitem(registry.FAMILIES, "acme", Acme())
    edit_json((folder := own("llama")) / "config.json", model_type="acme", use_alibi=True)
    cli.ok("convert", folder, tmp_path / "out", "--to_hf")
    cli.refuses("convert", folder, saying="use_alibi")
    for changes in ({"gate": "other"}, {"conv": 4}):
        edit_json(folder / "config.json", drop=["use_alibi", "gate"], **changes)
        cli.refuses("convert", folder, tmp_path / "other", "--to_hf", saying=next(iter(changes)))


@pytest.mark.oracle
def test_the_check_ties_a_head_that_transformers_would_not(cli, own):
    edit_json((folder := own("step3p5")) / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    cli.ok("convert", folder, "--test_convert_precision")

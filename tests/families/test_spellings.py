"""One model can be stored in several ways. All are read, and the published one is written."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support import torch_dist
from tests.support.models import (
    BALANCING_BIAS,
    FAMILY_VARIANTS,
    VARIANTS,
    assert_config_kept,
    assert_same_bits,
    edit_json,
    edit_tensors,
    in_float32,
    load_model,
    read_json,
    read_tensors,
    sampled,
)


def there_and_back(cli, source, *flags):
    result = cli.ok("convert", source, source.parent / "mcore", *flags, "--json").json
    cli.ok("convert", source.parent / "mcore", source.parent / "back")
    return source.parent / "back", result


@pytest.mark.parametrize(
    "variant", sampled(name for name in FAMILY_VARIANTS if "num_experts_per_tok" in VARIANTS[name])
)
def test_experts_as_transformers_holds_them_in_memory(cli, own, tiny, variant):
    folder = own(variant)
    state = {name: tensor.clone() for name, tensor in load_model(folder).state_dict().items()}
    assert any(name.endswith("experts.down_proj") for name in state)
    save_file(state, folder / "model.safetensors")
    assert_same_bits(there_and_back(cli, folder)[0], in_float32(read_tensors(tiny(variant))))


def test_only_the_mtp_layers_experts_are_fused(cli, own, tiny):
    def fuse(tensors):
        gate, up, down = (
            torch.stack([tensors.pop(f"mtp.layers.0.mlp.experts.{e}.{kind}_proj.weight") for e in range(12)])
            for kind in ("gate", "up", "down")
        )
        tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        tensors["mtp.layers.0.mlp.experts.down_proj"] = down

    folder = own("qwen3_next-mtp")
    edit_tensors(folder, fuse)
    edit_json(folder / "config.json", drop=["mtp_num_hidden_layers"])  # as in the published config
    back, result = there_and_back(cli, folder)
    assert_same_bits(back, tiny("qwen3_next-mtp"))
    assert "--mtp-num-layers 1" in result["megatron_flags"]
    assert_config_kept(back, folder)


def test_a_config_that_counts_mtp_layers_which_transformers_dropped(cli, own, tiny):
    folder = own("deepseek_v3")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    back, result = there_and_back(cli, folder)
    assert "It is taken as 0" in result["warnings"][0] and "mtp" not in " ".join(result["megatron_flags"][:-4])
    assert_same_bits(back, tiny("deepseek_v3"))
    assert read_json(back / "config.json")["num_nextn_predict_layers"] == 0


def test_mtp_layers_are_dropped_only_when_asked(cli, own, tiny):
    folder = own("glm4_moe-mtp")
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    assert_same_bits(there_and_back(cli, folder)[0], tiny("glm4_moe-mtp"))
    cli.ok("convert", folder, folder.parent / "less", "--skip", "model.layers.4.*")
    assert not any("mtp" in name for name in torch_dist.read_tensors(folder.parent / "less"))


def test_an_mtp_layer_without_its_copies(cli, own, tiny):
    folder, copies = own("glm4_moe-mtp"), ("embed_tokens", "shared_head.head")
    edit_tensors(folder, lambda tensors: [tensors.pop(f"model.layers.4.{name}.weight") for name in copies])
    assert_same_bits(there_and_back(cli, folder)[0], tiny("glm4_moe-mtp"))


def test_a_cast_passes_the_balancing_bias_by(cli, own):
    folder = own("deepseek_v3")
    expected = {n: t if n.endswith(BALANCING_BIAS) else t.half() for n, t in read_tensors(folder).items()}
    assert_same_bits(there_and_back(cli, folder, "--torch_dtype", "float16")[0], expected)


@pytest.mark.oracle
def test_kimi_is_checked_with_deepseeks_code(cli, own, tiny):
    folder = own("deepseek_v3")
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "configuration.Config"})
    back, result = there_and_back(cli, folder, "--test_convert_precision")
    assert result["family"] == "kimi_k2" and result["precision"]["passed"]
    assert_same_bits(back, tiny("deepseek_v3"))


@pytest.mark.oracle
def test_qwen2_5_vl_as_published_has_no_nested_sizes(cli, own):
    folder = own("qwen2_5_vl")
    text = read_json(folder / "config.json")["text_config"]
    rope = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    flat = {key: value for key, value in text.items() if key not in ("model_type", "rope_parameters")}
    edit_json(folder / "config.json", drop=["text_config"], **flat | rope)
    assert_same_bits(there_and_back(cli, folder, "--test_convert_precision")[0], folder)


@pytest.mark.oracle
def test_a_tower_has_ms_swifts_keys_and_the_check_sees_it(cli, mcore, tiny):
    root, key = mcore("qwen3_5"), "visual.visual.blocks.0.attn.qkv.weight"
    stored = torch_dist.read_tensors(root)
    assert {name.partition(".")[0] for name in stored} == {"language_model", "visual"}
    assert torch.equal(stored[key], read_tensors(tiny("qwen3_5"))["model.visual.blocks.0.attn.qkv.weight"])
    torch_dist.edit_tensors(root, lambda tensors: tensors.update({key: tensors[key].roll(4, 0)}))
    assert cli("verify", tiny("qwen3_5"), root, "--logits").code == 1


def test_gpt2_as_first_published(cli, own, tiny):
    folder = own("gpt2")
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in read_tensors(folder).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 64, 64).tril()}, folder / "model.safetensors")
    assert_same_bits(there_and_back(cli, folder)[0], tiny("gpt2"))


@pytest.mark.parametrize("variant", ["qwen3_next", "qwen3_5_text"])
def test_the_swift_dialect_is_told_from_its_names(cli, own, variant):
    folder = own(variant)
    assert_same_bits(there_and_back(cli, folder, "--dialect", "swift")[0], folder)
    with torch_dist.editing_args(folder.parent / "mcore") as args:
        assert vars(args).pop("mcore_bridge_dialect") == "swift"
    cli.ok("verify", folder, folder.parent / "mcore")
    cli.refuses("verify", folder, folder.parent / "mcore", "--logits", saying="swift dialect")


def test_the_swift_dialect_keeps_qwen3_nexts_own_order_of_rows(mcore, tiny):
    ours, theirs = torch_dist.read_tensors(mcore("qwen3_next", dialect="swift")), read_tensors(tiny("qwen3_next"))

    def by_group(module, groups, *names):
        return torch.cat([theirs[f"{module}.{name}.weight"].unflatten(0, (groups, -1)) for name in names], 1).flatten(
            0, 1
        )

    conv = theirs["model.layers.0.linear_attn.conv1d.weight"].split([20, 20, 72])
    expected = {
        "1.self_attention.linear_qkv": by_group("model.layers.1.self_attn", 4, "q_proj", "k_proj", "v_proj"),
        "0.self_attention.in_proj": by_group("model.layers.0.linear_attn", 2, "in_proj_qkvz", "in_proj_ba"),
        "0.self_attention.conv1d": torch.cat([part.unflatten(0, (2, -1)) for part in conv], 1).flatten(0, 1),
        "0.self_attention.out_norm": theirs["model.layers.0.linear_attn.norm.weight"],
    }
    assert_same_bits({key: ours[f"decoder.layers.{key}.weight"] for key in expected}, expected)


def test_the_norm_that_is_stored_minus_one_loses_no_bit(cli, own):
    folder, name = own("qwen3_next"), "model.layers.0.linear_attn.norm.weight"
    edit_tensors(folder, lambda tensors: tensors[name].mul_(0.01))
    back, result = there_and_back(cli, folder)
    stored = torch_dist.read_tensors(folder.parent / "mcore")["decoder.layers.0.self_attention.out_norm.weight"]
    assert torch.equal(stored, read_tensors(folder)[name].float() - 1) and not result["warnings"]
    assert_same_bits(back, folder)
    edit_tensors(folder, lambda tensors: tensors[name].mul_(1e-6))
    assert f"Even float32 rounds {name}" in cli.ok("convert", folder, "--dry_run", "--output_dir", back / "x").out

"""Other tools' keys. `tests/peers` holds them against the tools themselves."""

import math
import re
import shutil

import pytest
import torch
import yaml

from tests.support import torch_dist
from tests.support.adapters import peft_logits, save_adapter
from tests.support.models import assert_close, assert_same_bits, edit_tensors, logits_of, read_json, read_tensors

BRIDGE = "--dialect", "megatron-bridge"
RUN_CONFIG = "iter_0000001/run_config.yaml"
BY_BRIDGE = ["nvb-gemma3_text", "nvb-gpt_oss", "nvb-olmoe", "nvb-qwen3", "nvb-qwen3_next"]
BY_OTHERS = ["swift-deepseek_v3-mtp", "swift-glm4", "swift-gpt_oss", "swift-olmoe", "swift-qwen3", "swift-qwen3_next"]
BY_OTHERS += ["mbridge-qwen3_moe"]
ADAPTERS = ["nvb-lora-qwen3", "nvb-lora-qwen3_moe", "swift-lora-tp2-qwen3"]


def test_each_fixture_is_tried(fixtures):
    tried = [*BY_BRIDGE, *BY_OTHERS, *ADAPTERS, "te-stock-deepseek_v3"]
    assert sorted(tried) == sorted(path.name for path in (fixtures / "peers").iterdir())


@pytest.mark.parametrize("name", [*BY_BRIDGE, *BY_OTHERS])
def test_what_the_peers_wrote(cli, fixtures, tmp_path, name):
    saved = fixtures / "peers" / name
    cli.ok("convert", saved / "mcore", tmp_path / "hf", *([] if name in BY_BRIDGE else ["--model", saved / "hf"]))
    assert_same_bits(tmp_path / "hf", saved / "hf")
    assert read_json(tmp_path / "hf/config.json")["model_type"] == read_json(saved / "hf/config.json")["model_type"]
    # For these two Megatron-Bridge took the published models' windows and rope, as its run_config.yaml says.
    if name not in ("nvb-gemma3_text", "nvb-gpt_oss"):
        assert_close(logits_of(tmp_path / "hf"), logits_of(saved / "hf"), 1e-6)


def test_a_float32_checkpoint_of_transformer_engines_stays_float32(cli, fixtures, tmp_path):
    saved = fixtures / "peers/te-stock-deepseek_v3"
    cli.ok("convert", saved / "mcore", tmp_path / "hf", "--model", saved / "hf")
    assert_same_bits(tmp_path / "hf", {name: tensor.float() for name, tensor in read_tensors(saved / "hf").items()})


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_peers_adapters(cli, fixtures, tmp_path, name):
    saved = fixtures / "peers" / name
    merging = "--to_hf", "--model", saved / "hf", "--torch_dtype", "float32"
    cli.ok("convert", saved / "mcore", tmp_path / "ours", *merging, *(["--lora_alpha", 4] if "nvb" in name else []))
    assert_close(logits_of(tmp_path / "ours"), peft_logits(saved / "hf", saved / "peft"))


@pytest.mark.parametrize(
    ("variant", "flags", "key"),
    [
        ("glm4", ["--dialect", "swift"], "decoder.layers.mlp.post_mlp_layernorm.weight"),
        ("minimax_m2", ["--dialect", "swift"], "decoder.layers.self_attention.k_norm.weight"),
        ("glm4_moe-mtp", ["--dialect", "swift"], "decoder.layers.3.mlp.router.weight"),
        ("gemma3_text", BRIDGE, "decoder.layers.mlp.linear_fc2.post_layernorm.weight"),
        ("qwen2_5_vl", BRIDGE, "visual.blocks.1.attn.qkv.weight"),
        ("gemma3", BRIDGE, "multi_modal_projector.proj.weight"),
        ("mistral3", BRIDGE, "vision_tower.ln_pre.weight"),
        ("gemma4", ["--dialect", "swift"], "language_model.embed_tokens_per_layer.weight"),
        ("gemma4-moe", ["--dialect", "swift"], "language_model.decoder.layers.1.experts_mlp.per_expert_scale"),
        ("kimi_k25", BRIDGE, "mm_projector.proj.2.weight"),
        ("qwen3_vl", BRIDGE, "vision_model.decoder.deepstack_merger_list.patch_norm.bias"),
        ("qwen3_vl", [*BRIDGE, "--layer_keys", "numbered"], "vision_model.decoder.layers.1.mlp.linear_fc1.bias"),
        ("qwen3_5_moe", BRIDGE, "language_model.decoder.layers.7.mlp.router.weight"),
    ],
)
def test_each_dialect_is_read_with_no_flag(cli, tiny, tmp_path, variant, flags, key):
    result = cli.ok("convert", tiny(variant), tmp_path / "mcore", *flags, "--json").json
    assert key.encode() in (tmp_path / "mcore/iter_0000001/.metadata").read_bytes()
    assert bool(result["megatron_flags"]) == (variant == "glm4_moe-mtp")
    assert (flags[1] in cli.ok("inspect", tmp_path / "mcore").out.split()) == (variant != "glm4_moe-mtp")
    back = cli.ok("convert", tmp_path / "mcore", tmp_path / "hf", "--json").json
    assert_same_bits(tmp_path / "hf", tiny(variant))
    assert not back["left_out"]
    cli.ok("verify", tmp_path / "mcore", tiny(variant))


def test_a_plain_output_replaces_the_run_config_of_an_earlier_one(cli, tiny, tmp_path):
    cli.ok("convert", tiny("qwen3"), tmp_path / "mcore", *BRIDGE)
    config = yaml.safe_load((tmp_path / "mcore" / RUN_CONFIG).read_text())
    assert config["model"]["extra_checkpoint_metadata"]["hf_model_id"] == str(tiny("qwen3"))
    cli.ok("convert", tiny("llama"), tmp_path / "mcore", "--exist_ok")
    assert not (tmp_path / "mcore" / RUN_CONFIG).exists()


@pytest.mark.parametrize(
    ("variant", "flags", "advised"),
    [
        ("qwen3", [], ["megatron-bridge"]),
        ("glm4", [], ["swift"]),
        ("qwen3_next", [], ["swift", "megatron-bridge"]),
        ("qwen2_moe", ["--transformer_impl", "local"], ["swift"]),
        ("qwen2_moe", [], []),
        ("granite", [], []),
    ],
)
def test_the_result_names_the_flag_that_a_tool_needs(cli, tiny, tmp_path, variant, flags, advised):
    notes = " ".join(cli.ok("convert", tiny(variant), tmp_path / "mcore", *flags, "--dry_run", "--json").json["notes"])
    assert [dialect for dialect in ("swift", "megatron-bridge") if f"--dialect {dialect}" in notes] == advised


@pytest.mark.parametrize(
    ("variant", "flags", "saying"),
    [
        ("mistral", ["--dialect", "swift"], "ms-swift 4.6 converts no mistral"),
        ("mixtral", BRIDGE, "Only its load_megatron_model"),
        ("llama-biases", BRIDGE, "no mapping for a Llama's biases"),
        ("granite", BRIDGE, "Megatron-Bridge's model lacks the multipliers"),
        ("qwen3_moe", [*BRIDGE, "--transformer_impl", "local"], "cannot load the keys of the local layer spec"),
    ],
)
def test_what_the_named_tool_cannot_do_is_a_warning(cli, tiny, tmp_path, variant, flags, saying):
    assert saying in " ".join(cli.ok("convert", tiny(variant), tmp_path / "mcore", *flags, "--json").json["warnings"])


def test_what_cannot_be_written_for_a_tool_is_refused(cli, tiny, tmp_path):
    out = tmp_path / "mcore"
    cli.refuses("convert", tiny("olmo2"), out, *BRIDGE, saying="no modules for a olmo2")
    cli.refuses("convert", tiny("qwen3"), out, *BRIDGE, "--via", "model", saying="--via files")
    cli.refuses("convert", tiny("glm4"), out, "--dialect", "swift", "--via", "model", saying="--via files")
    adapter = save_adapter(tmp_path / "peft", tiny("qwen3"), target_modules=["q_proj"], modules_to_save=["norm"])
    cli.refuses("convert", adapter, out, "--to_mcore", *BRIDGE, saying=["norm.weight", "--merge_lora true"])
    assert not out.exists()


@pytest.mark.parametrize(("layers", "is_clear"), [([0, 3], True), ([0], False)])
def test_an_adapter_shows_its_split_layers_by_its_run_config_or_its_names(cli, tiny, tmp_path, layers, is_clear):
    hf, ours = tiny("qwen3_5_text"), tmp_path / "mcore"
    only = "|".join(map(str, layers))
    peft = save_adapter(tmp_path / "peft", hf, target_modules=rf".*\.({only})\.mlp\.down_proj")
    cli.ok("convert", peft, ours, "--to_mcore", *BRIDGE)
    cli.ok("convert", ours, tmp_path / "merged", "--torch_dtype", "float32")
    assert_close(logits_of(tmp_path / "merged"), peft_logits(hf, peft))
    (ours / RUN_CONFIG).unlink()
    if is_clear:
        cli.ok("convert", ours, tmp_path / "again", "--torch_dtype", "float32")
        assert_same_bits(tmp_path / "again", tmp_path / "merged")
        return
    torch_dist.edit_tensors(ours, lambda all_: [all_.pop(name) for name in list(all_) if ".layers.1." not in name])
    cli.refuses("convert", ours, tmp_path / "again", saying="run_config.yaml")


@pytest.mark.parametrize("variant", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_for_swift_keeps_the_rows_of_whole_experts(cli, tiny, tmp_path, variant):
    peft = save_adapter(tmp_path / "peft", tiny(variant), target_modules=["o_proj"])
    flags = "--to_mcore", "--tensor_model_parallel_size", 2, "--json"
    result = cli.ok("convert", peft, tmp_path / "out", *flags, "--dialect", "swift").json
    assert not result["warnings"] and "megatron-bridge" not in " ".join(result["notes"])
    assert (
        torch.load(tmp_path / "out/iter_0000001/common.pt", weights_only=False)["args"].expert_tensor_parallel_size == 1
    )
    if variant == "qwen3_moe":
        split = cli.ok("convert", peft, tmp_path / "split", *flags, "--expert_tensor_parallel_size", 2).json
        assert "only at an expert TP of 1" in " ".join(split["warnings"])


def test_a_scale_that_differs_in_its_last_digit_still_gives_a_config(cli, tiny, tmp_path):
    hf = shutil.copytree(tiny("gemma3_text", query_pre_attn_scalar=24), tmp_path / "hf")
    cli.ok("convert", hf, tmp_path / "mcore", *BRIDGE)
    run = shutil.copytree(tmp_path / "mcore/iter_0000001", tmp_path / "run")
    torch.save({}, run / "common.pt")
    config = yaml.safe_load((run / "run_config.yaml").read_text())
    assert config["model"]["softmax_scale"] != 1 / math.sqrt(24)
    config["model"] |= {"softmax_scale": 1 / math.sqrt(24), "hf_model_id": None}
    (run / "run_config.yaml").write_text(yaml.safe_dump(config))
    cli.ok("convert", run, tmp_path / "rebuilt")
    assert read_json(tmp_path / "rebuilt/config.json")["query_pre_attn_scalar"] == 24


def test_modules_that_we_do_not_know_get_no_config(cli, fixtures, tmp_path):
    run = shutil.copytree(fixtures / "peers/nvb-olmoe/mcore", tmp_path / "run")
    config = next(run.rglob("run_config.yaml"))
    config.write_text(config.read_text().replace("olmoe_layer_spec", "my_layer_spec"))
    cli.refuses("convert", run, tmp_path / "hf", saying=["my_layer_spec", "--model"])


@pytest.mark.parametrize("trained", [False, True])
def test_float32_sinks_are_narrowed_only_if_a_trainer_widened_them(cli, own, tmp_path, trained):
    hf = own("gpt_oss")
    factor = 1.001 if trained else 1
    edit_tensors(hf, lambda all_: all_.update({n: t.float() * factor for n, t in all_.items() if "sinks" in n}))
    cli.ok("convert", hf, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", hf)

    (tmp_path / "mcore/mcore_bridge_manifest.json").unlink()  # As if another tool had written it.
    cli.ok("convert", tmp_path / "mcore", tmp_path / "theirs")
    name = "model.layers.2.self_attn.sinks"
    sinks = read_tensors(tmp_path / "theirs")[name]
    assert sinks.dtype == (torch.float32 if trained else torch.bfloat16)
    assert torch.equal(sinks.float(), read_tensors(hf)[name])


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("variant", "dialect"),
    [("olmoe", "swift"), *((name, "megatron-bridge") for name in ("gemma3_text", "qwen2_5_vl", "qwen3_5_moe"))],
)
def test_the_check_runs_other_tools_keys_and_can_fail(cli, tiny, tmp_path, monkeypatch, variant, dialect, streamed):
    monkeypatch.setattr("mcore_bridge.verify.logits._streams", lambda *_: streamed)
    outcome = cli.ok("convert", tiny(variant), tmp_path / "mcore", "--dialect", dialect, "--test_convert_precision")
    assert ("reading of the vision tower" in " ".join(outcome.out.split())) == (variant == "qwen3_5_moe")

    def damage(tensors):
        tensors[next(n for n in tensors if re.search(r"q_norm|post_layernorm|visual.merger.mlp|patch_norm", n))] *= 2

    torch_dist.edit_tensors(tmp_path / "mcore", damage)
    assert cli("verify", tiny(variant), tmp_path / "mcore", "--logits").code == 1


@pytest.mark.parametrize(
    ("variant", "key", "shape"),
    [
        ("gemma4_text-moe", "decoder.layers.self_attention_global.linear_qkv.weight", (2, 192, 32)),
        ("gemma4_text", "decoder.layers.3.self_attention_global.linear_qkv.weight", (256, 32)),
    ],
)
def test_gemma4s_rows_that_no_layer_reads(cli, tiny, tmp_path, variant, key, shape):
    ours = tmp_path / "ours"
    assert "written as zeros" in cli.ok("convert", tiny(variant), ours, *BRIDGE).out
    assert torch_dist.read_tensors(ours)[key].shape == shape
    assert "that no layer reads" in cli.ok("convert", ours, tmp_path / "back").out
    assert_same_bits(tmp_path / "back", tiny(variant))
    cli.refuses("convert", tiny(variant), tmp_path / "x", *BRIDGE, "--test_convert_precision", saying="own modules")
    cli.refuses("verify", tiny(variant), ours, "--logits", saying="plain `verify`")


def test_head_gates_in_an_order_that_is_not_known_are_refused(cli, mcore):
    root = mcore("step3p5")
    with torch_dist.editing_args(root) as args:
        args.head_wise_attn_gate = True
    cli.refuses("convert", root, saying="head_wise_attn_gate")

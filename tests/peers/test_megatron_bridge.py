"""The real Megatron-Bridge reads what we write, and writes what we read."""

import re

import pytest
import torch

from mcore_bridge.architecture.dialects import TOOLS
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.peers.peer import PeerFailed
from tests.peers.published import assert_same_change, assert_same_weights, with_mixers_in_bfloat16
from tests.support.adapters import edit_adapter, save_adapter
from tests.support.models import (
    assert_close,
    assert_same_bits,
    edit_json,
    edit_tensors,
    in_float32,
    load_model,
    logits_of,
    read_tensors,
    rope,
    tokens,
)
from tests.support.variants.sizes import YARN
from tests.support.variants.vision import SIGLIP

pytestmark = [pytest.mark.peers, pytest.mark.slow, pytest.mark.xdist_group("megatron-bridge")]

COPIES = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)")
IN_FLOAT32 = re.compile(r"\.hc_(attn|ffn)_|compress_ape")  # It saves these so, and all of Qwen4-Exp.
DIALECT = "--dialect", "megatron-bridge"
MTP = {"mtp_num_hidden_layers": 1}
MINISTRALS_YARN = {"factor": 16.0, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
MINISTRALS_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
# Its own import sets these to the published models' values, whatever the config says.
AS_IT_ASSUMES = {
    "gemma3_text": {"num_hidden_layers": 7, "layer_types": None},
    "gemma3": {"num_hidden_layers": 7, "layer_types": None, "vision_config": SIGLIP | {"vision_use_head": False}},
    "gpt_oss": {"swiglu_limit": 7.0}
    | rope(**YARN | {"factor": 32.0, "original_max_position_embeddings": 4096}, truncate=False),
    "sarvam_mla": {"rms_norm_eps": 1e-6},
    "glm4_moe_lite": {"rms_norm_eps": 1e-6},
    "deepseek_v3-mtp": {"rms_norm_eps": 1e-6},
    "mistral3": {"rms_norm_eps": 1e-5} | rope(**YARN | MINISTRALS_YARN),
    "qwen3_vl_moe": rope(mrope_section=[1, 1, 1]),
    "qwen3_5_moe_text": MTP,
    "qwen3_5": MTP,
    "qwen4_exp_text": rope(partial_rotary_factor=0.25),
    "nemotron_h": {"rms_norm_eps": 1e-5},
    "nemotron_h-latent": {"rms_norm_eps": 1e-5, "layer_norm_epsilon": 1e-5, "conv_kernel": 4, "num_experts_per_tok": 4},
    **{name: {"vocab_size": 256, "vocab_size_per_layer_input": 256} for name in ("gemma4_text", "gemma4")},
    "gemma4-moe": {"tie_word_embeddings": True},
    "falcon_h1-normed": {"rms_norm_eps": 1e-5, "mamba_d_ssm": 64},
}
TEXT = ["llama", "llama-llama3-rope", "llama-linear-rope", "mistral", "qwen2", "qwen3", "qwen3_moe", "olmoe", "gpt_oss"]
TEXT += ["deepseek_v3", "deepseek_v3-mtp", "glm4_moe", "glm4_moe-mtp", "glm4_moe_lite", "minimax_m2", "gemma3_text"]
TEXT += ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
VISION = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "glm4v_moe", "mistral3"]
MAMBA = ["nemotron_h", "nemotron_h-latent", "falcon_h1-normed"]  # No config is rebuilt for them.
PLAIN = ["hy_v3", "exaone_moe", "mimo-mtp", "bailing_moe-mtp", "sarvam_moe", "sarvam_mla"]  # Nor for these.
# Our run_config.yaml cannot give its model of these.
PRETRAINED = ["exaone4", "ernie4_5_moe", "glm_moe_dsa", "mimo_v2_flash", "gemma4_text", "gemma4_text-moe"]
PRETRAINED += ["gemma4", "gemma4-moe", "qwen4_exp_text", "qwen4_exp", "glm5_next"]
LARGEST = ["deepseek_v4-drafting"]


@pytest.fixture
def model(published):
    return lambda variant, **changes: published(variant, **AS_IT_ASSUMES.get(variant, {}) | changes)


def test_each_model_of_its_table_is_tried():
    """Two are only other names, of deepseek_v3 and of bailing_moe. kimi_k25's tower needs the release's own code."""
    tried = {variant.partition("-")[0] for variant in (*TEXT, *VISION, *MAMBA, *PLAIN, *PRETRAINED, *LARGEST)}
    assert tried | {"kimi_k2", "bailing_moe_v2", "kimi_k25"} == TOOLS["megatron-bridge"].models.keys()


@pytest.mark.parametrize("variant", [*TEXT, *VISION, *MAMBA, *PLAIN])
def test_both_ways(megatron_bridge, model, cli, tmp_path, variant):
    hf, theirs, ours = model(variant), tmp_path / "theirs", tmp_path / "ours"
    megatron_bridge("import_ckpt", hf=hf, out=theirs)
    assert not cli.ok("convert", hf, ours, *DIALECT, "--json").json["warnings"]
    assert_same_weights(ours, theirs)

    base = ("--model", hf) if variant.startswith("falcon_h1") else ()  # That provider does not name its source.
    warnings = cli.ok("convert", theirs, tmp_path / "by-us", *base, "--json").json["warnings"]
    assert not (base and warnings)
    assert_same_bits(with_mixers_in_bfloat16(read_tensors(tmp_path / "by-us")), hf)
    for way in ("export_ckpt", "load_as_pretrained"):
        megatron_bridge(way, hf=hf, checkpoint=ours, out=tmp_path / way)
        exported = read_tensors(tmp_path / way)  # It leaves out GLM's copies of the embedding and the head.
        assert_same_bits(exported, {n: t for n, t in read_tensors(hf).items() if n in exported or not COPIES.search(n)})

    if variant in TEXT:  # With its base model gone, run_config.yaml alone tells what it is.
        hf.rename(tmp_path / "gone")
        cli.ok("convert", theirs, tmp_path / "rebuilt")
        assert_close(logits_of(tmp_path / "rebuilt"), logits_of(tmp_path / "by-us"), 1e-6)
        assert (tmp_path / "rebuilt/tokenizer.json").read_bytes() == next(theirs.rglob("tokenizer.json")).read_bytes()


@pytest.mark.parametrize("variant", PRETRAINED)
def test_both_ways_where_it_builds_the_model_itself(megatron_bridge, model, cli, tmp_path, variant):
    hf, theirs, ours = model(variant), tmp_path / "theirs", tmp_path / "ours"
    plain = read_tensors(hf)
    if variant in ("gemma4_text", "gemma4"):  # The releases have these, though no layer reads them.
        layers = "model.language_model.layers" if variant == "gemma4" else "model.layers"
        unread = {f"{layers}.{n}.self_attn.k_norm.weight": torch.ones(size) for n, size in ((2, 6), (3, 16))}
        edit_tensors(hf, lambda tensors: tensors.update({name: t.bfloat16() for name, t in unread.items()}))
    megatron_bridge("import_ckpt", hf=hf, out=theirs)
    base = ("--model", hf) if variant == "ernie4_5_moe" else ()  # It routes by the sigmoid, which is another model.
    cli.ok("convert", theirs, tmp_path / "by-us", *base)
    wide = {name: t for name, t in plain.items() if "qwen4" in variant or IN_FLOAT32.search(name)}
    assert_same_bits(tmp_path / "by-us", plain | in_float32(wide))

    assert cli.ok("convert", hf, ours, *DIALECT, "--json").json["warnings"]
    megatron_bridge("load_as_pretrained", hf=hf, checkpoint=ours, out=tmp_path / "by-it")
    exported = read_tensors(tmp_path / "by-it")
    assert_same_bits({name: exported[name].to(tensor.dtype) for name, tensor in plain.items()}, plain)


@pytest.mark.parametrize("variant", LARGEST)
def test_the_largest_both_ways(megatron_bridge, model, cli, tmp_path, variant):
    """It holds DeepSeek-V4's table of experts in int32, and no config is rebuilt for these."""
    hf, theirs, ours = model(variant), tmp_path / "theirs", tmp_path / "ours"
    megatron_bridge("import_ckpt", hf=hf, out=theirs)
    assert not cli.ok("convert", hf, ours, *DIALECT, "--json").json["warnings"]
    assert_same_weights(ours, theirs)
    cli.ok("convert", theirs, tmp_path / "by-us")
    megatron_bridge("export_ckpt", hf=hf, checkpoint=ours, out=tmp_path / "by-it")
    for exported in map(read_tensors, (tmp_path / "by-us", tmp_path / "by-it")):
        assert_same_bits(exported | {name: t.long() for name, t in exported.items() if "tid2eid" in name}, hf)


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next"])
def test_the_config_that_it_makes_of_our_run_config(megatron_bridge, model, cli, tmp_path, variant):
    hf = model(variant, **({"n_group": 1, "topk_group": 1} if variant == "glm4_moe" else {}))
    cli.ok("convert", hf, tmp_path / "ours", *DIALECT)
    megatron_bridge("export_with_its_config", hf=hf, checkpoint=tmp_path / "ours", out=tmp_path / "by-it")
    assert_close(logits_of(tmp_path / "by-it"), logits_of(hf), 1e-6)


def test_its_multipliers_are_held_against_the_config(megatron_bridge, model, cli, tmp_path):
    megatron_bridge("import_ckpt", hf=(hf := model("falcon_h1-normed")), out=tmp_path / "theirs")
    edit_json(hf / "config.json", key_multiplier=0.5)
    result = cli.ok("convert", tmp_path / "theirs", "--model", hf, "--json").json
    assert "key_multiplier = 0.45" in " ".join(result["warnings"])


def test_it_cannot_export_the_biases_of_a_llama_as_the_result_says(megatron_bridge, model, cli, tmp_path):
    hf, ours = model("llama-biases"), tmp_path / "ours"
    assert "a Llama's biases" in " ".join(cli.ok("convert", hf, ours, *DIALECT, "--json").json["warnings"])
    with pytest.raises(PeerFailed, match="bias"):
        megatron_bridge("export_ckpt", hf=hf, checkpoint=ours, out=tmp_path / "exported")


# With the settings that its own import would lose, and with families that it has no import for.
OTHERS = ["deepseek_v2", "deepseek_v3-yarn", "qwen2-yarn-tuned", "qwen2-window", "qwen3_moe-mixed", "llama-biases"]
OTHERS += [
    "qwen3_next-mtp",
    "mixtral",
    "qwen2_moe",
    "phi3",
    "smollm3",
    "dots1",
    "gpt2",
    "granite",
    "llama-short-llama3-rope",
]


@pytest.mark.parametrize("variant", [*TEXT, *VISION, *MAMBA, *OTHERS, *PLAIN])
def test_its_model_of_our_run_config_computes_the_same_unless_we_warn(
    megatron_bridge, published, cli, tmp_path, variant
):
    changes = {"rms_norm_eps": 1e-5} if "gemma3" in variant else {}  # That of its last norms, as a note says.
    changes |= AS_IT_ASSUMES[variant] if variant in MAMBA else {}
    hf, ours = published(variant, dtype=torch.float32, **changes), tmp_path / "ours"
    warnings = cli.ok("convert", hf, ours, *DIALECT, "--json").json["warnings"]
    megatron_bridge("logits", iteration=ours / "iter_0000001", tokens=tokens().tolist(), out=tmp_path / "logits.pt")
    logits, expected = torch.load(tmp_path / "logits.pt"), logits_of(hf)
    if any("compute something else" in warning for warning in warnings):
        assert variant not in MAMBA
        assert (logits - expected).abs().max() > 1e-3
    else:
        assert_close(logits, expected)


@pytest.mark.parametrize("variant", ["gemma3", "glm4v_moe", "mistral3", "mistral3-small"])
def test_its_model_of_our_run_config_sees_an_image(megatron_bridge, published, cli, tmp_path, variant):
    changes = {"sliding_window": 5} if variant == "gemma3" else {}  # As in the releases, an image fits in the window.
    hf, ours = published(variant, dtype=torch.float32, rms_norm_eps=1e-5, **changes), tmp_path / "ours"
    assert not cli.ok("convert", hf, ours, *DIALECT, "--json").json["warnings"]
    tower = Description.of_folder(hf).model.arch.tower
    row, image = with_sample_image(tower, (1 + tokens()[0] % 199).tolist())  # It takes GLM's token 0 for padding.
    torch.save(image, saved := tmp_path / "image.pt")
    megatron_bridge("logits", iteration=ours / "iter_0000001", tokens=[row], image=saved, out=tmp_path / "logits.pt")
    expected = load_model(hf)(ids := torch.tensor([row]), **transformers_inputs(tower, ids, image)).logits
    assert_close(torch.load(tmp_path / "logits.pt"), expected)


def test_it_rejects_the_default_output_as_the_result_says(megatron_bridge, model, cli, tmp_path):
    hf, ours = model("qwen3"), tmp_path / "ours"
    assert "Add --dialect megatron-bridge." in " ".join(cli.ok("convert", hf, ours, "--json").json["notes"])
    with pytest.raises(PeerFailed):
        megatron_bridge("export_ckpt", hf=hf, checkpoint=ours, out=tmp_path / "exported")
    megatron_bridge("load_as_pretrained", hf=hf, checkpoint=ours, out=tmp_path / "loaded")
    assert_same_bits(tmp_path / "loaded", hf)


ADAPTERS = {
    "qwen3": {},
    "qwen3_moe": {"share_expert_adapters": False},
    "deepseek_v3": {"target_modules": ["linear_q_down_proj", "linear_kv_up_proj", "linear_proj"]},
    "gemma3_text": {},
    "qwen3_5_text": {},
    "qwen3_vl": {},
    "nemotron_h": {"target_modules": ["linear_qkv", "linear_proj", "out_proj"]},
}


@pytest.mark.parametrize("variant", ADAPTERS)
def test_adapters_both_ways(megatron_bridge, model, cli, tmp_path, variant):
    hf, theirs, peft, ours = model(variant), tmp_path / "theirs", tmp_path / "peft", tmp_path / "ours"
    theirs.mkdir()
    saved = {"checkpoint": theirs, "peft": peft, "merged": tmp_path / "merged"}
    megatron_bridge("save_adapter", hf=hf, **saved, dim=4, alpha=8, **ADAPTERS[variant])
    cli.ok("convert", theirs, tmp_path / "our-merge", "--to_hf", "--model", hf, "--lora_alpha", 8)
    torch.testing.assert_close(*map(read_tensors, (tmp_path / "our-merge", saved["merged"])), rtol=2**-7, atol=2**-9)
    alone = "--model", hf, "--merge_lora", "false"
    cli.ok("convert", theirs, tmp_path / "by-us", "--to_hf", "--lora_alpha", 8, *alone)
    if variant not in VISION:  # Its PEFT form keeps the rows of the tower's attention in Megatron's order.
        assert_same_change(cli, hf, tmp_path / "by-us", peft)

    cli.ok("convert", tmp_path / "by-us", ours, "--to_mcore", *DIALECT, *alone)
    assert_same_weights(ours, theirs)
    megatron_bridge("export_adapter_ckpt", hf=hf, iteration=ours / "iter_0000001", out=tmp_path / "by-it")
    assert_same_change(cli, hf, tmp_path / "by-it", peft)


@pytest.mark.parametrize(("variant", "targets"), [("llama", ["q_proj", "v_proj", "up_proj"]), ("glm4_moe", ["o_proj"])])
def test_it_reads_an_adapter_that_peft_made(megatron_bridge, model, cli, tmp_path, variant, targets):
    hf, ours = model(variant), tmp_path / "ours"
    peft = save_adapter(tmp_path / "peft", hf, target_modules=targets)
    edit_adapter(peft, lambda tensors: tensors.update({name: t.bfloat16() for name, t in tensors.items()}))
    cli.ok("convert", peft, ours, "--to_mcore", *DIALECT)
    megatron_bridge("export_adapter_ckpt", hf=hf, iteration=ours / "iter_0000001", out=tmp_path / "by-it")
    assert_same_change(cli, hf, tmp_path / "by-it", peft)

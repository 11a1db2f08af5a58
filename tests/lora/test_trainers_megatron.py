"""Factors as NeMo, Megatron-Bridge, ms-swift and MindFormers leave them: under a prefix, or among the base weights."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from mcore_bridge.cli.convert_mindspore import main as script
from mcore_bridge.lora.sources import open_adapter
from tests.support import torch_dist
from tests.support.adapters import peft_logits, save_adapter
from tests.support.mindspore import mindformers, save_weights
from tests.support.models import SIZES, assert_close, logits_of, read_json, read_tensors

PROJ = "decoder.layers.self_attention.linear_proj"
OUTPUT = "model.layers.3.self_attn.o_proj.weight"


def random(*shape):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


A, B = random(4, 2, 48), random(4, 32, 2)
NEMO = {f"{PROJ}.adapter.linear_in.weight": A, f"{PROJ}.adapter.linear_out.weight": B}
SWIFT = {f"{PROJ}.lora_A.default.weight": A, f"{PROJ}.lora_B.default.weight": B}


@pytest.fixture
def base(tiny):
    return tiny("llama", dtype=torch.float32)


def save(folder, tensors, prefix=""):
    dcp.save({prefix + name: tensor for name, tensor in tensors.items()}, checkpoint_id=folder, no_dist=True)
    torch.save({}, folder / "common.pt")
    return folder


def assert_merged(folder, base, scale):
    torch.testing.assert_close(read_tensors(folder)[OUTPUT], read_tensors(base)[OUTPUT] + scale * B[3] @ A[3])


def fiddle(**objects):
    def item(value):
        return {"type": "ref", "key": value} if value in objects else {"type": "leaf", "value": value}

    table = {key: {"items": [[f"Attr(name='{n}')", item(v)] for n, v in own.items()]} for key, own in objects.items()}
    return json.dumps({"root": item("context"), "objects": table})


RECORDS = {
    "model.yaml": "model_transform:\n  _target_: nemo.collections.llm.peft.lora.LoRA\n  alpha: 6\n  dim: 2\n",
    "io.json": fiddle(context={"model": "llama"}, llama={"model_transform": "lora"}, lora={"dim": 2, "alpha": 6}),
}


@pytest.mark.parametrize("record", RECORDS)
def test_nemos_adapter_has_a_prefix_and_its_alpha_in_the_context(cli, base, tmp_path, record):
    weights = save(tmp_path / "run/weights", NEMO, "module.")
    cli.refuses("convert", weights, "--model", base, saying="--lora_alpha")
    (tmp_path / "run/context").mkdir()
    (tmp_path / "run/context" / record).write_text(RECORDS[record])
    cli.ok("convert", tmp_path / "run", tmp_path / "out", "--model", base)
    assert_merged(tmp_path / "out", base, 3)


@pytest.mark.parametrize("peft", ["{dim: 2, alpha: 0}", "{dim: 2}"])
def test_a_run_config_without_an_alpha(cli, base, tmp_path, peft):
    (save(tmp_path / "a", NEMO) / "run_config.yaml").write_text(f"peft: {peft}")
    cli.refuses("convert", tmp_path / "a", "--model", base, saying=["has no scale", "--lora_alpha"])


@pytest.fixture
def on_a_run(cli, base, tmp_path):
    """An adapter of Megatron-Bridge's, and the checkpoint that it was trained on."""

    def make(iteration):
        run, adapter = tmp_path / "sft", save(tmp_path / "adapter", NEMO)
        cli.ok("convert", base, run)
        (run / "iter_0000001").rename(run / f"iter_{iteration:07d}")
        (run / "latest_checkpointed_iteration.txt").write_text(str(iteration))
        named = {"model": {"hf_model_id": str(base)}, "checkpoint": {"pretrained_checkpoint": str(run)}}
        (adapter / "run_config.yaml").write_text(json.dumps({"peft": {"dim": 2, "alpha": 6}, **named}))
        return run, adapter

    return make


@pytest.mark.parametrize(("iteration", "told"), [(0, "notes"), (500, "warnings")])
def test_a_model_that_stands_in_for_the_adapters_base_is_told(cli, base, on_a_run, tmp_path, iteration, told):
    run, adapter = on_a_run(iteration)
    for name, flags in {"alone": ("--merge_lora", "false"), "merged": ("--model", base)}.items():
        result = cli.ok("convert", adapter, tmp_path / name, "--to_hf", *flags, "--json").json
        assert [kind for kind in ("notes", "warnings") if f"trained on {run}," in " ".join(result[kind])] == [told]
    assert "trained on" not in cli.ok("convert", adapter, tmp_path / "on-the-run", "--to_hf").out
    assert_merged(tmp_path / "on-the-run", base, 3)


@pytest.mark.parametrize("days", [-1, 1])
def test_a_base_that_was_saved_after_the_adapter_is_a_warning(cli, on_a_run, tmp_path, days):
    run, adapter = on_a_run(500)
    shutil.copytree(run / "iter_0000500", run / "iter_0000100")
    for file in (run / "iter_0000500").iterdir():
        os.utime(file, (0, time.time() + days * 86400))
    warnings = cli.ok("convert", adapter, tmp_path / "out", "--to_hf", "--json").json["warnings"]
    assert ("newer than the adapter" in " ".join(warnings)) == (days > 0)


def test_a_base_that_has_moved_is_named_with_both_ways_out(cli, base, on_a_run, tmp_path):
    run, adapter = on_a_run(500)
    moved = run.rename(tmp_path / "moved")
    cli.refuses("convert", adapter, tmp_path / "out", saying=["pretrained_checkpoint", "--mcore_model", "--model"])
    cli.ok("convert", adapter, tmp_path / "out", "--mcore_model", moved)
    assert_merged(tmp_path / "out", base, 3)


@pytest.mark.parametrize(("tensor", "expert_tensor", "warns"), [(2, None, True), (1, 2, True), (2, 1, False)])
def test_a_shared_adapter_of_split_experts_is_a_warning(cli, tiny, tmp_path, tensor, expert_tensor, warns):
    base = tiny("qwen3_moe")
    config, module = read_json(base / "config.json"), "decoder.layers.mlp.experts.experts.linear_fc2.adapter"
    layers, hidden, inner = (config[key] for key in ("num_hidden_layers", "hidden_size", "moe_intermediate_size"))
    factors = {"linear_in": random(layers, 2, inner), "linear_out": random(layers, hidden, 2)}
    adapter = save(tmp_path / "adapter", {f"{module}.{name}.weight": factor for name, factor in factors.items()})
    sizes = {"tensor_model_parallel_size": tensor, "expert_tensor_parallel_size": expert_tensor}
    (adapter / "run_config.yaml").write_text(json.dumps({"peft": {"dim": 2, "alpha": 6}, "model": sizes}))
    warnings = cli.ok("convert", adapter, tmp_path / "out", "--model", base, "--json").json["warnings"]
    assert ("not the model that was trained" in " ".join(warnings)) == warns


@pytest.fixture
def together(cli, base, tmp_path):
    def make(factors, wrapper="", prefix=""):
        cli.ok("convert", base, tmp_path / "plain")
        tensors = torch_dist.read_tensors(tmp_path / "plain")
        tensors[f"{PROJ}{wrapper}.weight"] = tensors.pop(f"{PROJ}.weight")
        return save(tmp_path / "both", tensors | factors, prefix)

    return make


@pytest.mark.parametrize(
    ("factors", "wrapper", "prefix"), [(NEMO, "", "module."), (NEMO, ".to_wrap", ""), (SWIFT, ".base_layer", "a.b.")]
)
@pytest.mark.slow
def test_base_and_factors_together(cli, base, together, tmp_path, factors, wrapper, prefix):
    both = together(factors, wrapper, prefix)
    refusal = cli("convert", both, "--model", base)
    assert refusal.code == 2 and "--lora_alpha" in refusal.err and "--skip" not in refusal.err
    cli.ok("convert", both, tmp_path / "out", "--model", base, "--lora_alpha", 6, "--test_convert_precision")
    assert_merged(tmp_path / "out", base, 3)
    cli.ok("verify", both, tmp_path / "out", "--lora_alpha", 6)
    assert cli("verify", both, base, "--lora_alpha", 6, "--logits").code == 1
    found = cli.ok("inspect", both, "--model", base, "--json").json
    assert (found["problem"], found["layout"]["adapter_tensors"]) == (None, 2)


@pytest.mark.slow
def test_a_vision_models_factors(cli, tiny, tmp_path):
    base = tiny("qwen3_vl", dtype=torch.float32)
    adapter = save_adapter(tmp_path / "peft", base, target_modules=["o_proj"])
    cli.ok("convert", adapter, tmp_path / "factors")
    cli.ok("convert", base, tmp_path / "whole")
    factors, whole = (torch_dist.read_tensors(tmp_path / name) for name in ("factors", "whole"))
    text_only = {name.removeprefix("language_model."): tensor for name, tensor in factors.items()}
    for name, tensors in (("text", text_only), ("both", whole | factors)):
        cli.ok("convert", save(tmp_path / name, tensors, "module."), "--model", base, "--lora_alpha", 6)
        assert_close(logits_of(tmp_path / f"{name}-hf"), peft_logits(base, adapter), 1e-5)


@pytest.mark.parametrize("name", ["nvb-lora-qwen3", "nvb-lora-qwen3_moe", "swift-lora-tp2-qwen3"])
@pytest.mark.slow
def test_the_real_tools_factors_among_their_base_weights(cli, fixtures, tmp_path, name):
    folder = fixtures / "peers" / name
    cli.ok("convert", folder / "hf", tmp_path / "whole")
    flags = "--model", folder / "hf", "--lora_alpha", read_json(folder / "peft/adapter_config.json")["lora_alpha"]
    saved = open_adapter(str(folder / "mcore")).folder
    entries = dcp.FileSystemReader(saved).read_metadata().state_dict_metadata
    factors = {k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in entries.items() if hasattr(v, "size")}
    dcp.load(factors, checkpoint_id=saved, no_dist=True)
    both = save(tmp_path / "both", torch_dist.read_tensors(tmp_path / "whole") | factors)
    if (saved / "common.pt").exists():
        shutil.copyfile(saved / "common.pt", both / "common.pt")
    cli.ok("convert", both, tmp_path / "out", *flags, "--torch_dtype", "float32")
    assert_close(logits_of(tmp_path / "out"), peft_logits(folder / "hf", folder / "peft"), 1e-5)


def test_factors_taken_out_of_a_checkpoint_are_applied_once(cli, base, together, tmp_path):
    head = random(SIZES["vocab_size"], 32)
    both = together(SWIFT | {"output_layer.modules_to_save.default.weight": head})
    cli.ok("convert", both, tmp_path / "alone", "--model", base, "--lora_alpha", 6, "--merge_lora", "false")
    cli.ok("convert", tmp_path / "alone", tmp_path / "out", "--to_hf")
    assert_merged(tmp_path / "out", base, 3)
    assert torch.equal(read_tensors(tmp_path / "out")["lm_head.weight"], head)
    cli.refuses("convert", base, "--mcore_adapter", both, saying="holds its base model too")


def test_a_live_model_loads_the_merge(base, together):
    from mcore_bridge import Bridge

    both, bridge = together(NEMO, ".to_wrap"), Bridge.from_pretrained(base)
    chunks = bridge.build_model()
    bridge.load_weights(chunks, both, lora_alpha=6)
    torch.testing.assert_close(
        dict(bridge.export_weights(chunks))[OUTPUT], read_tensors(base)[OUTPUT] + 3 * B[3] @ A[3]
    )


def test_added_tokens_are_told_from_padding_by_the_tokenizer(cli, base, tmp_path):
    rows, count = random(256, 32), SIZES["vocab_size"] + 2
    whole = {f"{name}.modules_to_save.default.weight": rows for name in ("embedding.word_embeddings", "output_layer")}
    adapter = save(tmp_path / "a", SWIFT | whole)
    (adapter / "args.json").write_text('{"new_special_tokens": ["a", "b"], "lora_alpha": 6}')
    cli.refuses("convert", adapter, "--model", base, saying="--tokenizer")
    Tokenizer(models.WordLevel({f"w{n}": n for n in range(count)}, "w0")).save(str(adapter / "tokenizer.json"))
    (adapter / "tokenizer_config.json").write_text("{}")
    cli.ok("convert", adapter, tmp_path / "out", "--model", base)
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == count
    assert torch.equal(read_tensors(tmp_path / "out")["lm_head.weight"], rows[:count])


def test_skip_is_not_advised_for_factors_and_warns_of_them(cli, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    save_file(read_tensors(base) | {"model.layers.0.mlp.up_proj.ia3_l": random(56, 1)}, folder / "model.safetensors")
    refusal = cli("convert", folder)
    assert refusal.code == 2 and "ia3_l" in refusal.err and "--skip" not in refusal.err
    assert "lacks what that adapter learned" in cli.ok("convert", folder, "--skip", "*ia3*").out


def test_mindformers_factors(cli, base, tmp_path):
    arrays, layer = mindformers(base), "model.layers.3."
    gate, up = (arrays.pop(f"{layer}feed_forward.{name}.weight") for name in ("w1", "w3"))
    arrays[f"{layer}feed_forward.w_gate_hidden.weight"] = np.stack([gate, up], 1).reshape(-1, 32)
    a, b = random(3, 32), random(112, 3)
    for module, pair in (("attention.wo", (A[3], B[3])), ("feed_forward.w_gate_hidden", (a, b))):
        arrays |= {f"{layer}{module}.mindpet_delta_lora_{n}": t.numpy() for n, t in zip("ab", pair, strict=True)}
    file = save_weights(tmp_path / "ms/lora.ckpt", arrays)
    flags = "--model", base, "--fused_layout", "interleaved"
    cli.refuses("convert", file, *flags, saying=["LoRA", "--lora_alpha"])
    cli.ok("convert", file, tmp_path / "out", *flags, "--lora_alpha", 6, "--test_convert_precision")
    assert_merged(tmp_path / "out", base, 3)
    merged = read_tensors(tmp_path / "out")[f"{layer}mlp.up_proj.weight"]
    torch.testing.assert_close(merged, torch.from_numpy(up) + 2 * b[1::2] @ a)
    assert "lacks what that adapter learned" in cli.ok("convert", file, *flags, "--skip", "*mindpet*").out
    words = ["--mindspore_ckpt_path", str(file), *map(str, flags), "--lora_alpha", "6", "--torch_ckpt_dir"]
    assert script([*words, str(tmp_path / "one.safetensors")]) == 2
    assert script([*words, str(tmp_path / "script")]) == 0
    assert_merged(tmp_path / "script", base, 3)

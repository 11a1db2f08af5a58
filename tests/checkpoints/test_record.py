"""Whose setting wins: the user's, the run's, or that of the model it started from."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from tests.support import torch_dist
from tests.support.adapters import peft_logits, save_adapter
from tests.support.models import assert_close, edit_json, logits_of, read_json, read_tensors, rope
from tests.support.runs import put, save_config, save_megatron, save_tokenizer, save_zero
from tests.support.variants.sizes import YARN

CHANGES = {
    "llama": rope(9000.0) | {"rms_norm_eps": 0.02},
    "qwen2-yarn": rope(),
    "qwen3": rope(**YARN),
    "mixtral": {"num_experts_per_tok": 2, "sliding_window": 4},
    "glm4": rope(9000.0, partial_rotary_factor=0.5),
    "qwen3_vl": rope(9000.0, mrope_section=[3, 2, 1]),
}


@pytest.mark.parametrize("variant", CHANGES)
def test_saved_args_win_over_an_inherited_base(cli, tiny, tmp_path, variant):
    trained = tiny(variant, **CHANGES[variant])
    save = put(
        save_megatron(tmp_path / "run", trained, args={}), {"args.json": json.dumps({"model": str(tiny(variant))})}
    )
    assert "The run's settings are used" in cli.ok("convert", save, tmp_path / "out").out
    assert_close(logits_of(tmp_path / "out"), logits_of(trained), 1e-6)
    assert "configs compute differently" not in cli.ok("verify", tmp_path / "out", trained).out


def test_our_own_config_is_only_inherited_until_the_user_edits_it(cli, mcore, tiny, tmp_path):
    root = mcore("llama")
    with torch_dist.editing_args(root) as args:
        args.rotary_base = 9000
    cli.ok("convert", root, tmp_path / "trained")
    assert_close(logits_of(tmp_path / "trained"), logits_of(tiny("llama", **rope(9000.0))), 1e-6)
    edit_json(root / "config.json", note="mine")
    assert "rope.theta = 500, but the run has rope.theta = 9000" in cli.ok("convert", root, tmp_path / "edited").out
    assert_close(logits_of(tmp_path / "edited"), logits_of(tiny("llama")), 1e-6)


def test_a_run_that_no_config_of_the_base_can_describe_is_refused(cli, tiny, tmp_path):
    save = save_megatron(
        tmp_path / "run", tiny("llama"), args={"window_size": (4, 0), "hf_checkpoint": str(tiny("llama"))}
    )
    cli.refuses("convert", save, saying=["window.size", "No such llama config"])
    cli.ok("convert", save, "--model", tiny("llama"))


@pytest.mark.parametrize("kind", ["zero", "megatron", "huggingface"])
def test_an_explicit_model_wins_with_a_warning_unless_the_run_is_asked_for(cli, own, tiny, tmp_path, kind):
    base, trained, run = save_tokenizer(own("llama")), tiny("llama", **rope(9000.0), eos_token_id=9), tmp_path / "run"
    save_tokenizer(save_config(run, trained), eos=9, template="trained")
    if kind == "huggingface":
        shutil.copy(trained / "model.safetensors", run)
    else:
        save_zero(run / "global_step3", trained) if kind == "zero" else save_megatron(run / "iter_0000003", trained)
    warnings = " ".join(cli.ok("convert", run, tmp_path / "a", "--model", base, "--json").json["warnings"])
    for told in ("rope.theta = 500", "rope.theta = 9000", "'trained'", "'base'", "[9]", "--config_from run"):
        assert told in warnings
    assert_close(logits_of(tmp_path / "a"), logits_of(base), 1e-6)
    assert not cli.ok("convert", run, tmp_path / "b", "--model", base, "--config_from", "run", "--json").json[
        "warnings"
    ]
    assert_close(logits_of(tmp_path / "b"), logits_of(trained), 1e-6)
    assert AutoTokenizer.from_pretrained(tmp_path / "b").chat_template == "trained"
    assert GenerationConfig.from_pretrained(tmp_path / "b").eos_token_id == 9
    edit_json(base / "config.json", num_attention_heads=4, num_key_value_heads=2, head_dim=12)
    cli.refuses("convert", run, tmp_path / "c", "--model", base, saying=["heads = 4", "heads = 8"])


def test_files_that_were_only_saved_anew_are_no_conflict(cli, own, tiny, tmp_path):
    base, run = save_tokenizer(own("llama")), save_tokenizer(save_config(tmp_path / "run", tiny("llama")))
    for path in run.glob("*.json"):
        path.write_text(json.dumps(read_json(path), indent=7))
    save_zero(run / "global_step3", base)
    assert not cli.ok("convert", run, "--model", base, "--json").json["warnings"]


@pytest.mark.parametrize("rows", [256, 512])
def test_added_tokens_are_kept_with_the_runs_tokenizer_or_stop_the_job(cli, own, tiny, tmp_path, rows):
    base, trained = save_tokenizer(own("llama")), tiny("llama", vocab_size=rows - 20)
    args = {"vocab_size": None if rows == 512 else rows - 20}
    save = save_megatron(tmp_path / "run/iter_0000010", trained, rows=rows, args=args)
    cli.refuses("convert", save, "--model", base, saying=["may be trained tokens", "--tokenizer", "--vocab_size"])
    cli.ok("convert", save, tmp_path / "trimmed", "--model", base, "--vocab_size", 203)
    assert len(read_tensors(tmp_path / "trimmed")["lm_head.weight"]) == 203
    grown = save_tokenizer(tmp_path / "grown", rows - 20)
    cli.ok("convert", save, tmp_path / "named", "--model", base, "--tokenizer", grown)
    grown.rename(save / "tokenizer")
    assert f"keeps {rows - 20} rows" in cli.ok("convert", save, tmp_path / "found", "--model", base).out
    for out in (tmp_path / "named", tmp_path / "found"):
        assert_close(logits_of(out), logits_of(trained), 1e-6)
        assert len(AutoTokenizer.from_pretrained(out)) == rows - 20


def test_the_rows_that_the_runs_own_config_counts_are_kept(cli, mcore, tiny, tmp_path):
    out = cli.ok("convert", mcore("llama"), tmp_path / "out", "--model", tiny("llama", vocab_size=200)).out
    assert "vocab_size = 200" in out and "keeps those rows" in out
    assert_close(logits_of(tmp_path / "out"), logits_of(tiny("llama")), 1e-6)


def test_a_model_trained_from_scratch(cli, tiny, tmp_path):
    save = save_megatron(tmp_path / "run", tiny("llama"), rows=256, args={"vocab_size": None})
    cli.refuses("convert", save, saying=["--tokenizer", "--vocab_size"])
    cli.refuses("convert", save, "--tokenizer", tiny("llama"), saying="has no tokenizer files")
    words = save_tokenizer(tmp_path / "words", eos=7)
    cli.refuses("convert", save, "--tokenizer", words, "--vocab_size", 200, saying="has 203 tokens")
    for name, flags in (("a", ["--vocab_size", 203]), ("b", ["--tokenizer", words])):
        cli.ok("convert", save, tmp_path / name, *flags)
        assert_close(logits_of(tmp_path / name), logits_of(tiny("llama")), 1e-6)
    assert GenerationConfig.from_pretrained(tmp_path / "b").eos_token_id == 7
    assert read_json(tmp_path / "b/config.json")["eos_token_id"] == 7


def test_old_args_do_not_settle_the_yarn_of_latent_attention(cli, mcore, tmp_path):
    root = mcore("deepseek_v3-yarn")
    assert not cli.ok("convert", root, tmp_path / "a", "--json").json["warnings"]
    with torch_dist.editing_args(root) as args:
        del args.original_max_position_embeddings
    assert "do not settle YaRN's original_max_position_embeddings" in cli.ok("convert", root, tmp_path / "b").out


def test_a_new_end_of_sequence_reaches_the_generation_config(cli, own, tmp_path):
    base = save_tokenizer(own("llama"))
    adapter = save_tokenizer(save_adapter(tmp_path / "lora", base, target_modules=["q_proj"]), eos=69)
    cli.ok("convert", base, tmp_path / "merged", "--to_hf", "--adapters", adapter)
    assert GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [69, 2]
    cli.ok("convert", save_tokenizer(base, eos=69), tmp_path / "published", "--to_hf")
    assert GenerationConfig.from_pretrained(tmp_path / "published").eos_token_id == 2
    cli.ok("convert", put(base, {"trainer_state.json": "{}"}), tmp_path / "tuned", "--to_hf")
    assert GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == [69, 2]


@pytest.mark.parametrize("record", ["args.json", "config.json"])
def test_the_rope_that_an_adapter_was_trained_with(cli, tiny, tmp_path, record):
    base = tiny("qwen3", dtype=torch.float32)
    yarn = rope(**YARN | {"original_max_position_embeddings": 64}) | {"max_position_embeddings": 256}
    longer = tiny("qwen3", dtype=torch.float32, **yarn)
    adapter = save_adapter(tmp_path / "lora", base, target_modules=["q_proj"])
    if record == "args.json":
        put(adapter, {record: json.dumps({"model": str(base), "rope_scaling": "yarn", "max_model_len": 256.0})})
    else:
        shutil.copy(longer / record, adapter)
    cli.ok("convert", adapter, tmp_path / "inherited", "--to_hf")
    assert_close(logits_of(tmp_path / "inherited"), peft_logits(longer, adapter))
    assert "--config_from run" in cli.ok("convert", base, tmp_path / "named", "--to_hf", "--adapters", adapter).out
    assert_close(logits_of(tmp_path / "named"), peft_logits(base, adapter))


@pytest.mark.parametrize("family", ["qwen3", "olmoe", "qwen3_next"])
def test_what_megatron_bridge_wrote_needs_no_model(cli, fixtures, tmp_path, family):
    saved = fixtures / f"peers/nvb-{family}"
    run = shutil.copytree(saved / "mcore", tmp_path / "run", copy_function=shutil.copyfile)
    for name, base in (("gone", "/elsewhere"), ("here", saved / "hf"))[family != "qwen3" :]:
        text = (saved / "mcore/iter_0000000/run_config.yaml").read_text()
        lines = [line.partition(":")[0] + f": {base}" if "hf_model_id" in line else line for line in text.splitlines()]
        (run / "iter_0000000/run_config.yaml").write_text("\n".join(lines))
        result = cli.ok("convert", run, tmp_path / name, "--json").json
        assert not result["warnings"] and not any("run's settings" in note for note in result["notes"])
        assert_close(logits_of(tmp_path / name), logits_of(saved / "hf"), 1e-6)


def test_megatron_bridge_clamps_gpt_oss_at_seven_whatever_the_config_says(cli, fixtures, tmp_path):
    saved = fixtures / "peers/nvb-gpt_oss"
    out = cli.ok("convert", saved / "mcore", tmp_path / "named", "--model", saved / "hf").out
    assert "activation.limit = 1.5, but" in out and "activation.limit = 7 (by" in out
    cli.ok("convert", saved / "mcore", tmp_path / "run", "--model", saved / "hf", "--config_from", "run")
    assert read_json(tmp_path / "run/config.json")["swiglu_limit"] == 7

"""The output has a row for every token of its tokenizer, and loses none that was trained."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from tests.support.adapters import save_adapter
from tests.support.models import assert_close, edit_json, logits_of, read_tensors
from tests.support.runs import put, save_megatron, save_tokenizer


@pytest.fixture
def base(own):
    return save_tokenizer(own("llama"))


def with_added_tokens(folder, *tokens):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(folder))
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens)})
    tokenizer.save_pretrained(folder)
    return folder


def test_a_tokenizer_that_the_args_name_keeps_its_rows(cli, base, tiny, tmp_path):
    trained, grown = tiny("llama", vocab_size=205), save_tokenizer(tmp_path / "grown", 205)
    args = {"vocab_size": None, "tokenizer_model": str(grown), "hf_checkpoint": str(base)}
    save = save_megatron(tmp_path / "run", trained, rows=256, args=args)
    for name, flags in {"a": [], "b": ["--model", base], "c": ["--model", base, "--config_from", "run"]}.items():
        cli.ok("convert", save, tmp_path / name, *flags)
        assert_close(logits_of(tmp_path / name), logits_of(trained), 1e-6)
    assert "has 205 tokens, but the output has rows for only 203" in cli.ok("convert", save, "--vocab_size", 203).out


def test_tokens_that_only_args_json_tells_of(cli, base, tiny, tmp_path):
    record = {"args.json": json.dumps({"model": str(base), "new_special_tokens": ["<a>", "<b>"]})}
    trained, grown = tiny("llama", vocab_size=205), with_added_tokens(tmp_path / "grown", "<a>", "<b>")
    save = put(save_megatron(tmp_path / "run", trained, rows=256), record)
    cli.refuses("convert", save, saying=["new_special_tokens <a>, <b>", "--tokenizer"])
    cli.ok("convert", save, tmp_path / "out", "--tokenizer", grown)
    assert_close(logits_of(tmp_path / "out"), logits_of(trained), 1e-6)
    adapter = put(save_adapter(tmp_path / "lora", base, target_modules=["q_proj"]), record)
    assert "saved no tokenizer that has them" in cli.ok("convert", adapter, "--to_hf", "--dry_run").out


def test_an_adapters_tokenizer_is_held_against_the_merged_rows(cli, base, tiny, tmp_path):
    grown = with_added_tokens(tmp_path / "grown", "<a>", "<b>")
    plain = with_added_tokens(save_adapter(tmp_path / "plain", base, target_modules=["q_proj"]), "<a>", "<b>")
    assert "rows for only 203" in cli.ok("convert", plain, "--to_hf", "--dry_run").out
    cli.refuses("convert", plain, "--to_hf", "--tokenizer", grown, saying="has 205 tokens")
    whole = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    resized = save_adapter(tmp_path / "resized", tiny("llama", vocab_size=208), **whole)
    cli.ok("convert", base, tmp_path / "out", "--to_hf", "--adapters", resized, "--tokenizer", grown)
    assert len(read_tensors(tmp_path / "out")["lm_head.weight"]) == 208
    with_added_tokens(base, "<a>", "<b>")  # As Gemma 3 is published.
    assert not cli.ok("convert", plain, "--to_hf", "--dry_run", "--json").json["warnings"]


def test_a_state_dict_with_more_rows_than_its_base(cli, base, tiny, tmp_path):
    trained = tiny("llama", vocab_size=208)
    torch.save(read_tensors(trained), file := tmp_path / "trained.pt")
    cli.refuses("convert", file, "--model", base, saying=["--tokenizer", "--vocab_size"])
    cli.ok("convert", file, tmp_path / "out", "--model", base, "--tokenizer", save_tokenizer(tmp_path / "grown", 205))
    assert_close(logits_of(tmp_path / "out"), logits_of(trained), 1e-6)


def test_vocab_size_trims_any_source(cli, tiny, tmp_path):
    cli.ok("convert", tiny("llama"), tmp_path / "out", "--to_hf", "--vocab_size", 200)
    before, after = read_tensors(tiny("llama")), read_tensors(tmp_path / "out")
    assert all(after[name].equal(before[name][:200]) for name in ("lm_head.weight", "model.embed_tokens.weight"))
    assert logits_of(tmp_path / "out").shape[-1] == 200
    cli.refuses("convert", tiny("llama"), "--vocab_size", 204, saying="has only 203 rows")


def test_a_named_tokenizer_does_not_hide_the_adapters_generation_config(cli, base, tmp_path):
    adapter = save_adapter(tmp_path / "lora", base, target_modules=["q_proj"])
    edit_json(adapter / shutil.copy(base / "generation_config.json", adapter), eos_token_id=[2, 7], max_new_tokens=9)
    cli.ok("convert", adapter, tmp_path / "out", "--to_hf", "--tokenizer", save_tokenizer(tmp_path / "words", eos=11))
    settings = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (settings.eos_token_id, settings.max_new_tokens) == ([11, 2, 7], 9)


def test_a_template_that_is_lost_and_a_base_that_is_gone_are_named(cli, base, tmp_path):
    adapter = save_tokenizer(save_adapter(tmp_path / "lora", base, target_modules=["q_proj"]), template=None)
    assert "has no chat template" in cli.ok("convert", adapter, "--to_hf", "--dry_run").out
    base.rename(tmp_path / "moved")
    cli.refuses("convert", adapter, "--to_hf", saying=[base, "--model"])

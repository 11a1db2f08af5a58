"""What is written loads as it should: nested configs follow, and a broken tokenizer does not travel."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from mcore_bridge import Bridge, BridgeError
from tests.support.adapters import save_adapter
from tests.support.models import edit_json, load_model, read_json

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
TEMPLATE = "{% for m in messages %}{% generation %}{{ 'é' + m.content }}{% endgeneration %}{% break %}{% endfor %}"
# Three pieces, the trainer's settings and the normaliser's, as SentencePiece lays them out.
SENTENCEPIECE = b"\n\x03\n\x01a" * 3 + b"\x12\x02\x18\x01" + b"\x1a\x02\x18\x01"
WHOLE = {
    "tokenizer.json": json.dumps({"model": {"vocab": {f'\\"{{{n}}}}}\\': n for n in range(60_000)}}, "z": {}}).encode(),
    "tokenizer_config.json": b'{"eos_token": "</s>"}',
    "generation_config.json": b'{"eos_token_id": [2, 7]}',
    "chat_template.jinja": TEMPLATE.encode(),
    "tokenizer.model": SENTENCEPIECE,
}


def test_a_dtype_reaches_every_nested_config(cli, own, tmp_path):
    source = own("qwen2_5_vl")
    config = read_json(source / "config.json")
    parts = {"text_config": {"dtype": "bfloat16"}, "vision_config": {"torch_dtype": "bfloat16"}}
    edit_json(source / "config.json", **{key: config[key] | part for key, part in parts.items()})
    cli.ok("convert", source, tmp_path / "out", "--to_hf", "--torch_dtype", "float16")
    text = (tmp_path / "out/config.json").read_text()
    assert "bfloat16" not in text and text.count('"float16"') >= 3


def test_untying_reaches_the_nested_config(cli, tiny, tmp_path):
    base = tiny("qwen3_vl")
    adapter = save_adapter(tmp_path / "lora", base, target_modules=["q_proj"], modules_to_save=["lm_head"])
    cli.ok("convert", base, tmp_path / "out", "--to_hf", "--adapters", adapter)
    config = read_json(tmp_path / "out/config.json")
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False
    model = load_model(tmp_path / "out")
    assert not model.lm_head.weight.equal(model.get_input_embeddings().weight)


FAILED_TRANSFERS = (bytes(4096), b"<!DOCTYPE html><html>", b'{"error":"Entry not found"}', b"Entry not found")


def test_a_template_that_is_cut_inside_the_tokenizers_config(cli, own):
    path = own("llama") / "tokenizer_config.json"
    path.write_text('{"chat_template": "{% for m in messages %}{{ m"}')
    cli.refuses("convert", path.parent, "--dry_run", saying=["chat_template", path])
    path.write_text('{"chat_template": "{{ m }}{# not {{ #}"}')
    cli.ok("convert", path.parent, "--dry_run")


@pytest.mark.parametrize("name", WHOLE)
def test_a_broken_file_is_named(cli, own, tmp_path, name):
    source, whole = own("llama"), WHOLE[name]
    path = source / name
    path.write_bytes(whole)
    cli.ok("convert", source, "--dry_run")
    for content in (POINTER, b"", *FAILED_TRANSFERS, whole[:-1], whole[:-4], whole[: len(whole) * 2 // 3]):
        path.write_bytes(content)
        cli.refuses(
            "convert", source, tmp_path / "out", saying=[path, "git lfs pull"] if content is POINTER else [path]
        )
    path.unlink()
    path.symlink_to("../../blobs/gone")
    cli.refuses("convert", source, tmp_path / "out", saying=[path, "link to a file that is gone"])
    assert not (tmp_path / "out").exists()


def test_an_adapters_broken_tokenizer_is_named(cli, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=["q_proj"])
    (adapter / "tokenizer_config.json").symlink_to("gone")
    for merge in (True, False):
        cli.refuses("convert", adapter, "--merge_lora", merge, saying=[adapter / "tokenizer_config.json"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it_is_rewritten_for_transformers(cli, own, tokenizer, tmp_path, encoding):
    source = own("llama")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(source)
    (source / "generation_config.json").write_bytes(WHOLE["generation_config.json"])
    for path in (*source.glob("*.json"), source / "chat_template.jinja"):
        path.write_bytes(path.read_text().encode(encoding))
    cli.ok("convert", source, tmp_path / "out", "--to_hf")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 7]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_a_partial_snapshot_of_the_hubs_cache(cli, tiny, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = shutil.copytree(tiny("llama"), repository / "snapshots" / commit)
    assert "has no tokenizer" in cli.ok("convert", snapshot, tmp_path / "out", "--dry_run").out
    (repository / "trees").mkdir()
    published = {name: {} for name in ("config.json", "tokenizer.json", "merges.txt", "LICENSE")}
    (repository / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": published}))
    cli.refuses("convert", snapshot, tmp_path / "out", saying=[snapshot / "tokenizer.json", "never downloaded"])
    (snapshot / "tokenizer.json").write_text("{}")
    assert not cli.ok("convert", snapshot, tmp_path / "out", "--json").json["warnings"]


@pytest.mark.oracle
def test_a_bridge_warns_of_a_broken_tokenizer_at_once_and_saves_when_it_is_mended(own, tmp_path, one_rank):
    source = own("llama")
    (source / "tokenizer.json").write_bytes(POINTER)
    with pytest.warns(UserWarning, match="tokenizer.json is a Git LFS pointer"):
        bridge = Bridge.from_pretrained(source)
    models = bridge.build_model()
    with pytest.raises(BridgeError, match="Git LFS pointer"):
        bridge.save_weights(models, tmp_path / "out")
    (source / "tokenizer.json").write_text("{}")
    bridge.save_weights(models, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"

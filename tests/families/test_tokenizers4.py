"""Tokenizers that transformers 5 saved, in transformers 4.57. `.ci/run` shows how to make its environment."""

import os
import shutil
import string
import subprocess

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mcore_bridge import Bridge, ExportArguments, export
from tests.support.models import edit_json, read_json
from tests.support.torchrun import ROOT
from tests.workers.tokenizers4 import behaviour

PYTHON = os.environ.get("TRANSFORMERS4_PYTHON")
PIECES = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", "▁", "Ġ", *string.ascii_lowercase, "he"]
ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def generic(**options):
    engine = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(PIECES)}, [("h", "e")], unk_token="<unk>"))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=engine, **ROLES, **options)


def of_class(name, **options):
    vocabulary = {piece: id_ for id_, piece in enumerate(PIECES)}
    return lambda: getattr(transformers, name)(vocab=vocabulary, merges=[("h", "e")], **ROLES, **options)


# Each with a family that has it, since transformers 5 chooses the class by both.
TOKENIZERS = {
    "generic": ("llama", generic),
    "named-tokens": ("llama", lambda: generic(extra_special_tokens={"image_token": "<image>"})),
    "generic-for-qwen": ("qwen3", generic),
    "qwen": ("qwen3", of_class("Qwen2Tokenizer")),
    "gpt2": ("gpt2", of_class("GPT2Tokenizer")),
    "llama": ("llama", of_class("LlamaTokenizer", add_bos_token=True, add_prefix_space=True)),
    "llama-with-an-end": ("llama", of_class("LlamaTokenizer", add_bos_token=False, add_eos_token=True)),
    "gemma-without-a-start": ("gemma2", of_class("GemmaTokenizer", add_bos_token=False)),
    "code-llama": ("llama", of_class("CodeLlamaTokenizer")),
    "neox": ("olmoe", of_class("GPTNeoXTokenizer")),
}


def save(folder, tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.add_tokens(["plain"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    """Each source in NAME-source, and in NAME what came back from Megatron."""
    root = tmp_path_factory.mktemp("tokenizers")
    for name, (variant, make) in TOKENIZERS.items():
        source, mcore = save(shutil.copytree(tiny(variant), root / f"{name}-source"), make()), root / "mcore"
        export(ExportArguments(model=source, output_dir=mcore))
        export(ExportArguments(mcore_model=mcore, output_dir=root / name))
        shutil.rmtree(mcore)
    return root


@pytest.fixture(scope="module")
def in_4(converted):
    if not PYTHON:
        pytest.skip("set TRANSFORMERS4_PYTHON to an interpreter that has transformers 4.57")
    subprocess.run([PYTHON, ROOT / "tests/workers/tokenizers4.py", converted], check=True, timeout=600)
    return read_json(converted / "behaviour.json")


@pytest.mark.slow
@pytest.mark.xdist_group("tokenizers4")
@pytest.mark.parametrize("name", TOKENIZERS)
def test_both_versions_give_what_5_gives_for_the_source(converted, in_4, name):
    expected = behaviour(converted / f"{name}-source")
    assert "<tool>" in expected["special"] and in_4[f"{name}-source"] != expected
    assert behaviour(converted / name) == expected
    assert in_4[name] == expected


def test_the_result_tells_of_it_once_and_the_other_files_are_copies(cli, own, tmp_path):
    source = save(own("llama"), generic())
    assert "Restated tokenizer_config.json" in cli.ok("convert", source, tmp_path / "mcore").out
    assert "Restated" not in cli.ok("convert", tmp_path / "mcore", tmp_path / "back").out
    assert (tmp_path / "back/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


@pytest.mark.oracle
def test_a_bridge_saves_it_so_too(own, tmp_path, one_rank):
    bridge = Bridge.from_pretrained(save(own("llama"), generic()))
    bridge.save_weights(bridge.build_model(), tmp_path / "saved")
    assert read_json(tmp_path / "saved/tokenizer_config.json")["additional_special_tokens"] == ["<tool>"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tokenizer_class": "SentencePieceBackend"}, "it has no SentencePieceBackend"),
        ({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, "needs tokenizer.model"),
        ({"tokenizer_class": "GemmaTokenizer", "bos_token": "<mask>"}, "adds other tokens"),
    ],
)
def test_what_cannot_be_restated_is_a_warning(cli, own, changes, reason):
    source = save(own("llama"), generic())
    edit_json(source / "tokenizer_config.json", **changes)
    result = cli.ok("convert", source, "--json").json
    assert reason in " ".join(result["warnings"]) and "tokenizer" not in " ".join(result["notes"])


@pytest.mark.slow
def test_the_check_passes_in_4_on_what_5_saved(own, tmp_path):
    if not PYTHON:
        pytest.skip("set TRANSFORMERS4_PYTHON to an interpreter that has transformers 4.57")
    script = """
import sys
from mcore_bridge import ExportArguments, export
from mcore_bridge.cli.main import main

for source in sys.argv[1:]:
    report = export(ExportArguments(model=source, test_convert_precision=True, stop_words=["<tool>"])).precision
    assert report.input == "plain text", report.verdict
    assert main(["verify", source, f"{source}-mcore", "--logits", "--max_memory", "100MB"]) == 0
"""
    sources = [save(own(variant), generic()) for variant in ("qwen2-yarn", "gemma3_text", "qwen3_moe", "deepseek_v3")]
    done = subprocess.run([PYTHON, "-c", script, *sources], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("a layer at a time") == len(sources)

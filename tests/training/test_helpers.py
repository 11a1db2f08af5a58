import collections
import copy
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoTokenizer, BatchEncoding, GenerationConfig

from mcore_bridge import BridgeError, training
from tests.support.models import assert_same_bits, edit_json, load_model, randomise, read_json, tokens
from tests.support.runs import put


def test_the_package_is_lazy_and_a_scratch_folder_lasts_until_exit(tmp_path):
    code = """
import os, sys
from mcore_bridge.training import get_ckpt_dir, history_to_messages, merge_generation_config, scratch_folder
folder = scratch_folder("a")
(folder / "file").touch()
assert folder == scratch_folder("a") != scratch_folder("b")
if os.fork() == 0:
    sys.exit()
os.wait()
assert (folder / "file").exists() and "torch" not in sys.modules
print(folder)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip()).parent == tmp_path and not list(tmp_path.iterdir())
    assert all(callable(getattr(training, name)) for name in training.__all__)


def test_save_checkpoint_takes_each_file_from_the_first_source(own, tokenizer, tmp_path):
    base = put(own("llama"), {"args.json": "base", "notes/deep/a.txt": "base", "preprocessor_config.json": "base"})
    first = put(tmp_path / "first", {"preprocessor_config.json": "first", "head.bin": "first"})
    model, output = load_model(base).bfloat16(), tmp_path / "out"
    with pytest.warns(UserWarning, match="absent was not saved"):
        training.save_checkpoint(model, tokenizer, output, True, "40KB", [None, first], ["notes", "head.bin", "absent"])
    assert len(list(output.glob("*.safetensors"))) > 1
    assert_same_bits(output, base)
    assert AutoTokenizer.from_pretrained(output).convert_tokens_to_ids("stop") == 3
    names = ("args.json", "notes/deep/a.txt", "preprocessor_config.json", "head.bin")
    assert [(output / name).read_text() for name in names] == ["base", "base", "first", "first"]
    put(first, {"args.json": "first"})
    training.save_checkpoint(None, None, output, model_dirs=[output, first], additional_saved_files="notes")
    training.save_checkpoint(None, None, output, model_dirs=first)
    assert [(output / name).read_text() for name in names] == ["base", "base", "first", "first"]
    with pytest.raises(BridgeError, match="inside the source"):
        training.save_checkpoint(None, None, output, additional_saved_files=["../first"])


@pytest.mark.parametrize(("safe", "file"), [(True, "adapter_model.safetensors"), (False, "adapter_model.bin")])
def test_save_checkpoint_of_a_peft_model(tiny, tmp_path, safe, file):
    model = get_peft_model(load_model(tiny("llama")), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    training.save_checkpoint(model, None, tmp_path, safe_serialization=safe)
    assert (tmp_path / file).exists()
    loaded = PeftModel.from_pretrained(load_model(tiny("llama")), tmp_path)
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)


def test_save_checkpoint_of_a_sentence_transformer(own, tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(base := own("llama"))
    model = library.SentenceTransformer(str(base), device="cpu")
    training.save_checkpoint(model, tokenizer, tmp_path / "out")
    assert (tmp_path / "out/modules.json").exists()
    loaded = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert (loaded.encode("stop here") == model.encode("stop here")).all()


def test_get_ckpt_dir_prefers_adapters(tmp_path):
    model, plain, adapter = (str(tmp_path / name) for name in ("model", "plain", "adapter"))
    put(tmp_path, {"model/args.json": "{}", "adapter/args.json": "{}", "plain/other.json": "{}"})
    assert training.get_ckpt_dir(model, [plain, adapter]) == adapter
    assert training.get_ckpt_dir(model, [plain]) == training.get_ckpt_dir(model, None) == model
    assert training.get_ckpt_dir(None, plain) is None


def test_merging_generation_configs():
    original = GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=[2], num_beams=2, max_new_tokens=9)
    new = GenerationConfig(do_sample=False, max_new_tokens=5, num_beams=7, no_repeat_ngram_size=3)
    merged = training.merge_generation_config(original, new)
    assert (merged.do_sample, merged.max_new_tokens, merged.eos_token_id, merged.num_beams) == (False, 5, [2], 2)
    assert merged.no_repeat_ngram_size == original.no_repeat_ngram_size
    merged.eos_token_id.append(3)
    assert (original.eos_token_id, new.eos_token_id, new.num_beams) == ([2], None, 7)
    assert training.merge_generation_config({"top_k": 4}, {"top_p": 0.5, "num_beams": 3}) == {"top_k": 4, "top_p": 0.5}


@pytest.mark.parametrize(("before", "after"), [(None, [2, 3, 5]), (0, [0, 3, 5]), ([5, 1], [5, 1, 3])])
def test_only_single_tokens_become_eos_ids(tokenizer, before, after):
    config, processor = GenerationConfig(eos_token_id=before), SimpleNamespace(tokenizer=tokenizer)
    left = training.add_stop_words(config, ["stop", "stop here", "<end>", "unheard", "stop"], processor)
    assert (config.eos_token_id, left) == (after, ["stop here", "unheard"])


def test_a_tokenizers_own_engine_is_not_taken_for_it(tokenizer):
    tokenizer.tokenizer = object()
    assert training.tokenizer_of(tokenizer) is tokenizer
    with pytest.raises(BridgeError, match="not a tokenizer"):
        training.tokenizer_of(object())


@pytest.mark.parametrize("has_config", [True, False])
def test_stop_words_on_export(cli, own, tokenizer, tmp_path, has_config):
    source = own("llama")
    words = ("convert", source, tmp_path / "out", "--to_hf", "--stop_words", "<end>", "stop here", "--json")
    cli.refuses(*words, saying="needs a tokenizer")
    tokenizer.save_pretrained(source)
    edit_json(source / "config.json", eos_token_id=4)
    edit_json(source / "generation_config.json", repetition_penalty=1.5)
    if not has_config:
        (source / "generation_config.json").unlink()
    (warning,) = cli.ok(*words).json["warnings"]
    assert "'stop here'" in warning
    written = load_model(tmp_path / "out").generation_config
    assert (written.eos_token_id, written.bos_token_id) == ([2 if has_config else 4, 5], 1)
    assert (written.repetition_penalty == 1.5) == has_config


def test_additional_saved_files_on_export(cli, own, tmp_path):
    source = put(own("llama"), {"head.bin": "head", "extra/deep/a.dat": "a", "unasked.bin": ""})
    words = ("convert", source, tmp_path / "out", "--torch_dtype", "fp16", "--additional_saved_files")
    cli.refuses(*words, "absent.bin", saying=["absent.bin", source])
    cli.refuses(*words, "../llama/head.bin", saying="inside the source")
    cli.refuses(*words, "model.safetensors", saying="its own")
    cli.ok(*words, "head.bin", "extra/", "config.json")
    cli.ok("convert", tmp_path / "out", tmp_path / "back", "--additional_saved_files", "head.bin", "extra")
    assert [(tmp_path / "back" / name).read_text() for name in ("head.bin", "extra/deep/a.dat")] == ["head", "a"]
    assert not (tmp_path / "out/unasked.bin").exists()
    assert read_json(tmp_path / "out/config.json")["dtype"] == "float16"
    cli.ok("verify", tmp_path / "out")


def test_nested_inputs_keep_their_containers():
    Pair = collections.namedtuple("Pair", "first second")
    Box = dataclasses.make_dataclass("Box", ["value"], frozen=True)
    floats, ids = torch.ones(2), torch.ones(2, dtype=torch.long)
    inputs = BatchEncoding({"ids": ids, "deep": [Pair(floats, "text"), (None, Box(floats), b"bytes")]})
    halved, moved = training.to_float_dtype(inputs, torch.bfloat16), training.to_device(inputs, "meta")
    assert type(halved) is type(moved) is BatchEncoding and type(moved["deep"][1]) is tuple
    assert (halved["ids"].dtype, halved["deep"][0].first.dtype) == (torch.long, torch.bfloat16)
    assert moved["ids"].is_meta and moved["deep"][1][1].value.is_meta and moved["deep"][0].second == "text"
    assert inputs["ids"] is ids and inputs["deep"][1][1].value is floats


def test_a_history_with_a_system_and_a_tool():
    history = training.History(
        [["Weather?", "call"], ["sunny", ""], ["And?", None]],
        "Be brief.",
        [["user", "assistant"], ["tool", "assistant"], ["user", "assistant"]],
    )
    messages = training.history_to_messages(*history)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert [message["content"] for message in messages] == ["Be brief.", "Weather?", "call", "sunny", "", "And?"]
    assert training.messages_to_history(messages) == history
    with pytest.raises(BridgeError, match="tool_calls"):
        training.messages_to_history([{"role": "assistant", "content": "", "tool_calls": [1]}])


@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool"]), max_size=8))
def test_any_order_of_roles_survives_as_a_history(roles):
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert training.history_to_messages(*training.messages_to_history(messages)) == messages


def test_reading_messages(tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    file = put(tmp_path, {"m.json": json.dumps({"messages": messages})}) / "m.json"
    for value in (messages, json.dumps(messages), file, str(file), '[["hi", null]]'):
        assert training.read_messages(value) == messages
    for value in ("[]", "[1]", '[{"content": ""}]', "[oops", "{}", str(tmp_path / "absent")):
        with pytest.raises(BridgeError):
            training.read_messages(value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.calls = nn.ModuleList([nn.Linear(8, 8), nn.Dropout(0.3)]), 0

    def forward(self, hidden, *, scale):
        self.calls += 1
        return hidden + scale * self.parts[1](self.parts[0](hidden).tanh()) ** 2


class Seeing(nn.Module):
    """Its tower has more layers than its language model."""

    def __init__(self):
        super().__init__()
        self.visual = nn.ModuleDict({"blocks": nn.ModuleList(Block() for _ in range(4))})
        self.heads, self.layers = nn.ModuleList([nn.Linear(8, 8)]), nn.ModuleList(Block() for _ in range(3))

    def forward(self, hidden):
        for block in (*self.visual["blocks"], *self.layers):
            hidden = block(hidden=hidden, scale=0.5)
        return self.heads[0](hidden)


def backward(model, loss):
    """The gradients, and how many values were kept for them."""
    kept = []
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        value = loss(model.train())
    value.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}, sum(kept)


@pytest.mark.parametrize("tower", [False, True, "visual"])
@pytest.mark.parametrize("lora", [False, True])
def test_recomputation_gives_the_same_gradients(tower, lora):
    plain = randomise(Seeing())
    if lora:
        plain = get_peft_model(plain, LoraConfig(target_modules=["parts.0"], init_lora_weights=False))
    enabled = copy.deepcopy(plain)
    for _ in range(2):
        stacks = training.enable_gradient_checkpointing(enabled, tower)
    assert [name.removeprefix("base_model.model.") for name in stacks] == ["layers", "visual.blocks"][: 1 + bool(tower)]
    model, frozen = copy.deepcopy(enabled), torch.linspace(-1, 1, 64).reshape(8, 8)
    (expected, all_kept), (actual, kept) = (backward(m, lambda m: m(frozen).sum()) for m in (plain, model))
    assert_same_bits(actual, expected)
    assert kept < all_kept
    assert (model.layers[0].calls, model.visual["blocks"][0].calls) == (2, 2 if tower else 1)
    model.eval()(frozen).sum().backward()
    assert (model.layers[0].calls, enabled.layers[0].calls) == (3, 0)


def test_recomputation_in_a_transformers_model_with_a_cache(tiny):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    plain = get_peft_model(load_model(tiny("mixtral")), config)
    model = copy.deepcopy(plain)
    assert training.enable_gradient_checkpointing(model) == ["base_model.model.model.layers"]
    runs = (backward(m, lambda m: m(tokens(), labels=tokens(), use_cache=True).loss) for m in (plain, model))
    (expected, all_kept), (actual, kept) = runs
    assert_same_bits(actual, expected)
    assert kept < all_kept / 2
    with pytest.raises(BridgeError, match="no submodule named"):
        training.enable_gradient_checkpointing(model, vision_tower=True)

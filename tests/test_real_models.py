"""Published models, from the hub. Run with `pytest -m real_models`; Granite needs 10 GB of memory."""

import contextvars
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

from mcore_bridge import Bridge, cpu_support
from mcore_bridge.formats.huggingface.hub import download_watcher, locate
from tests.support.manual import example
from tests.support.models import assert_close, assert_same_bits, load_model, read_tensors

pytestmark = pytest.mark.real_models

SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def generate(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("model", [SMOLLM, GRANITE])
def test_there_and_back(cli, scratch, model):
    report = cli.ok("convert", model, scratch / "mcore", "--test_convert_precision", "--json").json["precision"]
    assert report["max_difference"] <= 1e-4 * report["largest_logit"] and report["input"] == "the chat template"
    cli.ok("convert", scratch / "mcore", scratch / "back")
    original = locate(model, weights=True)
    assert_same_bits(scratch / "back", original)
    text = generate(scratch / "back")
    assert text == generate(original) and "Paris" in text


@pytest.mark.parametrize("model", [SMOLLM])
def test_through_buckets(cli, bucket, scratch, model):
    original = locate(model, weights=True)
    steps = [model, bucket / "mcore"], [bucket / "mcore", bucket / "hf"], [bucket / "hf", scratch / "back", "--to_hf"]
    for step in steps:
        cli.ok("convert", *step)
    assert_same_bits(scratch / "back", original)
    assert "Paris" in generate(bucket.download("hf", scratch / "copy"))


def test_smolvlm_there_and_back_with_an_image(cli, scratch):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    report = cli.ok("convert", model, scratch / "mcore", "--test_convert_precision", "--json").json["precision"]
    assert report["max_difference"] <= 1e-4 * report["largest_logit"] and "image" in report["input"]
    cli.ok("convert", scratch / "mcore", scratch / "back")
    original = locate(model, weights=True)
    assert_same_bits(scratch / "back", original)
    for name in ("preprocessor_config.json", "processor_config.json"):
        assert (scratch / "back" / name).read_bytes() == (original / name).read_bytes()


def test_gpt2_there_and_back(cli, scratch):
    """Its file has names without `transformer.`, and each layer's causal mask."""
    model = "openai-community/gpt2"
    report = cli.ok("convert", model, scratch / "mcore", "--test_convert_precision", "--json").json["precision"]
    assert report["max_difference"] <= 1e-4 * report["largest_logit"]
    cli.ok("convert", scratch / "mcore", scratch / "back")
    original = read_tensors(locate(model, weights=True))
    weights = {f"transformer.{name}": tensor for name, tensor in original.items() if not name.endswith(".attn.bias")}
    assert_same_bits(scratch / "back", weights)


def test_the_manuals_example_gives_smolvlms_logits_for_a_picture(one_rank):
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    bridge = Bridge.from_pretrained(name, torch_dtype="float32")
    (model,) = bridge.build_model(perform_initialization=False)
    bridge.load_weights([model], name)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    names = {"model": model.eval(), "processor": processor, "position_ids": None}
    names |= {"prompts": ["<image>What is this?"], "pictures": [[Image.radial_gradient("L").convert("RGB")]]}
    with cpu_support(), torch.no_grad():
        exec(example("docs/vision.md", "processor("), names)
        expected = load_model(locate(name, weights=True))(**names["inputs"]).logits
    assert_close(names["logits"][..., : expected.shape[-1]], expected)


def test_a_download_reports_its_bytes_and_draws_no_bar_of_its_own(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    told, context = [], contextvars.copy_context()
    context.run(download_watcher.set, lambda _, nbytes, total: told.append(nbytes))
    folder = context.run(locate, SMOLLM, weights=True)
    assert sum(told) == (folder / "model.safetensors").stat().st_size
    shutil.rmtree(tmp_path)
    assert "Fetching" not in capfd.readouterr().err

"""Published models, from the hub. Run with `pytest -m real_models`; Granite needs 10 GB of memory."""

import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from mcore_bridge.formats.huggingface.hub import locate
from tests.support.models import assert_same_bits, read_tensors

pytestmark = pytest.mark.real_models

SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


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

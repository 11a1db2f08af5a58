"""Tiny models, built and saved by transformers, with distinct random values everywhere."""

import hashlib
import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.mtp import add_mtp_layers, stored_by
from tests.support.variants import COVERING, MAKERS, VARIANTS
from tests.support.variants.maker import Maker
from tests.support.variants.sizes import SIZES, rope

BALANCING_BIAS = ("e_score_correction_bias", "expert_bias", "router_bias")  # the ends of its names
FAMILY_VARIANTS = [name for name in VARIANTS if "-" not in name]


def each_family():
    """The variants to split over ranks, each with whether CI leaves it out."""
    return [(name, name not in COVERING) for name in dict.fromkeys([*FAMILY_VARIANTS, *COVERING])]


def is_sampled(variant):
    """Whether CI takes it in the tests that run over all families and that no family's own code decides."""
    families = {name.partition("-")[0] for name in COVERING} | {"llama", "qwen3_moe", "sarvam_moe", "idefics3"}
    return variant.partition("-")[0] in families


def beyond_ci(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def sampled(variants):
    return [name if is_sampled(name) else beyond_ci(name) for name in variants]


def parallel_sizes(variant, **sizes):
    """Megatron cannot split experts that have biases."""
    return sizes | ({"expert_tensor_parallel_size": 1} if variant.startswith("gpt_oss") else {})


def tiny_config(variant, **changes):
    settings = deepcopy(SIZES | rope() | VARIANTS[variant] | changes)
    model_type = variant.partition("-")[0]
    return maker_of(model_type).config(model_type, settings)


def maker_of(model_type):
    return MAKERS.get(model_type, Maker())


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.3 * values if "norm" in name else 0.2 * values)
        for name, buffer in model.named_buffers():
            if name.endswith(BALANCING_BIAS):
                buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
            elif name.endswith("layer_scalar"):
                buffer.copy_(1 + 0.2 * torch.randn(buffer.shape, generator=generator))
    return model


def save_tiny(folder, variant, dtype=torch.bfloat16, auto_class=AutoModelForCausalLM, **changes):
    settings = VARIANTS[variant] | changes
    maker = maker_of(variant.partition("-")[0])
    maker.save(randomise(maker.build(tiny_config(variant, **changes), auto_class)).to(dtype), folder)
    count = settings.get("num_nextn_predict_layers") or settings.get("mtp_num_hidden_layers")
    if count and not maker.saves_mtp:
        edit_tensors(folder, lambda tensors: add_mtp_layers(tensors, count, stored_by(variant.partition("-")[0])))
    if any(name.endswith(BALANCING_BIAS) for name in read_tensors(folder)):
        edit_tensors(folder, widen_balancing_biases)
    return folder


def widen_balancing_biases(tensors):
    """To float32 as in the published models, with values that bfloat16 cannot hold."""
    tensors |= {name: tensor.float() * 1.001 for name, tensor in tensors.items() if name.endswith(BALANCING_BIAS)}


def in_float32(tensors):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def tokens(length=16, batch=2):
    return torch.randint(SIZES["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(1))


def load_model(folder, auto_class=AutoModelForCausalLM):
    """In float32, and only if transformers finds exactly the tensors that it expects."""
    config = read_json(Path(folder) / "config.json")
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model, info = maker_of(config["model_type"]).load(folder, config, auto_class, **options)
    if getattr(model.config, "num_nextn_predict_layers", 0):
        inside = tuple(f"model.layers.{n}." for n in range(model.config.num_hidden_layers))
        info["unexpected_keys"] = [k for k in info["unexpected_keys"] if k.startswith(inside) or "layers." not in k]
    assert not any(info.values()), info
    return model.eval()


_LOGITS = {}


def logits_of(folder):
    """transformers' logits for `tokens()`. Many tests ask for one model's, so they are kept by the folder's bytes."""
    files = sorted(path for path in Path(folder).iterdir() if path.is_file())
    key = tuple((path.name, hashlib.sha256(path.read_bytes()).digest()) for path in files)
    if key not in _LOGITS:
        with torch.no_grad():
            _LOGITS[key] = load_model(folder)(tokens()).logits
    return _LOGITS[key].clone()


def assert_close(actual, expected, tolerance=1e-4):
    """Within a fraction of the largest expected value."""
    assert actual.shape == expected.shape
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error <= tolerance, f"relative error {error:.3g}"


def read_tensors(folder):
    """With the safetensors library, not with our reader."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        found = load_file(file)
        assert not found.keys() & tensors.keys()
        tensors |= found
    return tensors


def assert_same_bits(actual, expected):
    """Each is a folder or a dict of tensors."""
    actual, expected = (side if isinstance(side, dict) else read_tensors(side) for side in (actual, expected))
    assert expected and sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, drop=(), **changes):
    path.write_text(json.dumps({key: value for key, value in read_json(path).items() if key not in drop} | changes))


def assert_config_kept(output, source):
    """Every setting is there with its value. The output's config may also have transformers 4's names for them."""

    def kept(now, before):
        return all(
            kept(now[key], value) if key == "text_config" else now[key] == value for key, value in before.items()
        )

    assert kept(*(read_json(Path(folder) / "config.json") for folder in (output, source)))

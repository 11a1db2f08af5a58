"""Published models at their full size: the plan accounts for just the tensors that transformers' model has."""

import json
import math
import os
import struct
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from mcore_bridge import ExportArguments
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.conversion.inputs import open_inputs
from mcore_bridge.conversion.plan import make_plan
from mcore_bridge.conversion.resolve import resolve
from mcore_bridge.conversion.transform import transform
from mcore_bridge.formats.huggingface.quantisation import split_scheme
from mcore_bridge.registry import FAMILIES
from mcore_bridge.transforms.finite import Findings
from tests.support.models import read_json

CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
WITHOUT = pytest.mark.skip(reason="needs ../shared/configs, those of published models")
NAMES = sorted(path.stem for path in CONFIGS.glob("*.json")) or [pytest.param("none", marks=WITHOUT)]

# With tens of thousands of tensors, each takes some seconds, and transformers takes minutes to name them for saving.
LARGE = ("DeepSeek-V3", "DeepSeek-V4", "GLM-4.5", "GLM-5", "Kimi", "MiMo-V2", "MiniMax", "Qwen3-Next", "Qwen3-Coder")
LARGE += ("Qwen3-30B", "Qwen3-VL-30B", "Qwen3.5-35B")


def published(name):
    config = split_scheme(read_json(CONFIGS / f"{name}.json"))[0]
    # A backbone that is not tied is refused, by an error that asks for this.
    return config | {"tie_word_embeddings": True} if name == "e5_mistral_7b" else config


def cases():
    for path in sorted(CONFIGS.glob("*.json")):
        model_type = read_json(path)["model_type"]
        if model_type in FAMILIES and not (FAMILIES[model_type].runs_as or FAMILIES[model_type].own_code):
            large = path.stem.startswith(LARGE)
            for saved in (False,) if large else (False, True):
                marks = [pytest.mark.slow, *[pytest.mark.exhaustive] * (saved or large)]
                yield pytest.param(path.stem, saved, marks=marks)


def on_the_meta_device(config):
    """transformers' model, and its tensors but for the second name of each tied one."""
    settings = AutoConfig.for_model(**deepcopy(config))
    named = getattr(transformers, config.get("architectures", [""])[0], None)
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        model = (named._from_config if named else auto.from_config)(settings, attn_implementation="eager")
    return model, {name: t for name, t in model.state_dict().items() if name not in model.all_tied_weights_keys}


def save_hollow(folder, config, tensors):
    """A model whose file has its full length and takes no room."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype, width = ("BF16", 2) if tensor.is_floating_point() else ("I64", 8)
        start, end = end, end + width * math.prod(tensor.shape)
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_it_is_accepted_for_megatron(name):
    Description(published(name), name).model.arch.require_megatron()


@pytest.mark.parametrize(("name", "saved"), list(cases()))
def test_the_plan_takes_each_of_transformers_tensors_and_wants_no_other(scratch, name, saved):
    """Under the names that the model has in memory, and under those that `save_pretrained` gives them."""
    model, tensors = on_the_meta_device(published(name))
    tensors = revert_weight_conversion(model, tensors) if saved else tensors
    # Short of a dry run, which would find the disk too small.
    request = resolve(ExportArguments(model=save_hollow(scratch / "model", published(name), tensors), to_mcore=True))
    inputs = open_inputs(request)
    plan = make_plan(request, inputs, transform(request, inputs, Findings()), 1)
    taken = sum(math.prod(info.shape) for info in plan.source.weights.tensors.values())
    assert taken == sum(tensor.numel() for tensor in tensors.values())
    assert not plan.source.account.skipped

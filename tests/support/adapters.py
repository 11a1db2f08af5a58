"""Adapters that peft itself makes, with no factor left at zero, and what peft computes with them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils import load_peft_weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import load_model, tokens

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def save_adapter(folder, base, seed=5, model=None, **settings):
    config = LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
    model = load_model(base) if model is None else model
    torch.manual_seed(0)  # peft draws each lora_A from it.
    peft = get_peft_model(model, config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in peft.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    peft.save_pretrained(folder)
    return folder


def with_adapter(base, adapter, auto_class=AutoModelForCausalLM):
    """Only if peft has a place for every saved factor, and finds one for every place."""
    peft = PeftModel.from_pretrained(load_model(base, auto_class), adapter).eval()
    outcome = peft.load_adapter(adapter, "default")
    assert not outcome.unexpected_keys and not [key for key in outcome.missing_keys if "lora_" in key], outcome
    assert load_peft_weights(str(adapter))
    return peft


def peft_logits(base, adapter):
    with torch.no_grad():
        return with_adapter(base, adapter)(tokens()).logits


def edit_adapter(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")

"""Tiny models, built and saved by transformers, with distinct random values everywhere."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

# head_dim is not hidden / heads, the vocabulary needs padding, and there are more than ten experts.
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 6,
    "intermediate_size": 56,
    "vocab_size": 203,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def rope(theta=500.0, **scaling):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **scaling}}


# A variant's name starts with its model_type.
VARIANTS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-attention-bias": {"attention_bias": True},
    "llama-mlp-bias": {"mlp_bias": True},
    "llama-multi-head": {"num_key_value_heads": 8},
    "llama-linear-rope": rope(rope_type="linear", factor=4.0),
    "llama-llama3-rope": rope(500000.0, **LLAMA3, original_max_position_embeddings=8192)
    | {"max_position_embeddings": 16384},
    "llama-short-llama3-rope": rope(**LLAMA3 | {"high_freq_factor": 3.0}, original_max_position_embeddings=32),
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2-window": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen2-yarn": rope(**YARN),
    "qwen2-yarn-tuned": rope(**YARN, attention_factor=1.3, beta_fast=2.0, beta_slow=0.1, truncate=False),
    "qwen3": {},
    "qwen3-yarn-mscale": rope(**YARN, mscale=2.0, mscale_all_dim=0.7),
    "mixtral": EXPERTS | {"intermediate_size": 24, "sliding_window": 9},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe-mixed": QWEN_EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_moe-attention-bias": QWEN_EXPERTS | {"attention_bias": True},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": MULTIPLIERS | EXPERTS | {"intermediate_size": 24, "tie_word_embeddings": True},
}
FAMILY_VARIANTS = [name for name in VARIANTS if "-" not in name]


def tiny_config(variant, **changes):
    return AutoConfig.for_model(variant.partition("-")[0], **SIZES | rope() | VARIANTS[variant] | changes)


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.3 * values if "norm" in name else 0.2 * values)
    return model


def save_tiny(folder, variant, dtype=torch.bfloat16, auto_class=AutoModelForCausalLM, **changes):
    randomise(auto_class.from_config(tiny_config(variant, **changes))).to(dtype).save_pretrained(folder)
    return folder


def tokens(length=16, batch=2):
    return torch.randint(SIZES["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(1))


def load_model(folder, auto_class=AutoModelForCausalLM):
    """In float32, and only if transformers finds exactly the tensors that it expects."""
    model, info = auto_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def logits_of(folder):
    with torch.no_grad():
        return load_model(folder)(tokens()).logits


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

"""Tiny models as the peers need them: with a tokenizer, and with the keys and shapes of the published configs."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import torch_dist
from tests.support.models import SIZES, edit_json, edit_tensors, read_json, read_tensors, save_tiny

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "rope_theta": 500.0}
DELTA_ATTENTION = {"num_heads": 6, "head_dim": 10, "short_conv_kernel_size": 4}
# The peers read these, and transformers 5 does not save them.
KEYS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32"), SIGMOID),
    "glm_moe_dsa": SIGMOID | {"indexer_rope_interleave": True},
    "hy_v3": {"first_k_dense_replace": 1, "moe_router_use_sigmoid": True, "qk_norm": True},
    "mimo": {"architectures": ["MiMoForCausalLM"]},
    "bailing_moe": {"architectures": ["BailingMoeV2ForCausalLM"], "score_function": "sigmoid"},
    "sarvam_moe": {"architectures": ["SarvamMoEForCausalLM"], "num_experts": 12, "num_shared_experts": 1}
    | {"rope_theta": 500.0},
    "mimo_v2_flash": {"rope_theta": 5e6, "swa_rope_theta": 1e4, "swa_num_key_value_heads": 4, "sliding_window_size": 4}
    | {"hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1], "layernorm_epsilon": 1e-3}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "partial_rotary_factor": 0.334},
    "glm4v_moe": {"use_qk_norm": False},
    "glm5_next": {"scoring_func": "sigmoid", "linear_attn_config": DELTA_ATTENTION},
    "minimax_m2": {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
    },
    **{kind: {"full_attention_interval": 2} for kind in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
}
# The processor that ms-swift loads asks the tokenizer for these.
PROCESSORS_TOKENS = {
    "internvl": ("context_image_token", "video_token", "start_image_token", "end_image_token"),
    "gemma4": ("image_token", "video_token", "audio_token", "boi_token", "eoi_token", "boa_token", "eoa_token"),
}
# The peers fail on their own import of any other.
SHAPES = {
    "qwen2_moe": {"mlp_only_layers": []},
    "olmoe": {"num_key_value_heads": 8},
    "ernie4_5": {"use_bias": False},  # ms-swift drops them.
    "ernie4_5_moe": {"moe_layer_end_index": 3},
    "bailing_moe": {"n_shared_experts": 1},
    "sarvam_moe": {"n_shared_experts": 1, "attention_bias": False},
    "glm4v_moe": {"n_shared_experts": 1},
    "glm4_moe": {"n_shared_experts": 1},
}


def keep_norms_near_one(tensors):
    """Megatron-Bridge stores the delta net's norm minus 1 in bfloat16, which is exact only from 0.5 up."""
    tensors |= {name: 1 + (t - 1).abs() for name, t in tensors.items() if name.endswith("linear_attn.norm.weight")}


def save_published(folder, variant, dtype=torch.bfloat16, **changes):
    kind, path = variant.partition("-")[0], folder / "config.json"
    save_tiny(folder, variant, dtype, **SHAPES.get(kind, {}) | changes)
    edit_tensors(folder, keep_norms_near_one)
    edit_json(path, **KEYS.get(kind, {}))
    if text := (config := read_json(path)).get("text_config"):
        edit_json(path, text_config=text | {"dtype": config["dtype"]} | KEYS.get(kind, {}))
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    words = [*SPECIAL, *(f"w{number}" for number in range(len(SPECIAL), SIZES["vocab_size"]))]
    engine = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    special["extra_special_tokens"] = dict(zip(PROCESSORS_TOKENS.get(kind, ()), words[::-1], strict=False))
    PreTrainedTokenizerFast(tokenizer_object=engine, **special).save_pretrained(folder)
    return folder


def with_mixers_in_bfloat16(tensors):
    """Megatron makes two vectors of a Mamba mixer in float32, and the peers' imports save them so."""
    wide = {name: tensor for name, tensor in tensors.items() if name.endswith((".mixer.A_log", ".mixer.D"))}
    assert all(torch.equal(tensor.bfloat16().to(tensor.dtype), tensor) for tensor in wide.values())
    return tensors | {name: tensor.bfloat16() for name, tensor in wide.items()}


def assert_same_weights(ours, theirs):
    """Two Megatron checkpoints have the same keys, shapes and values, though a peer may hold a few in another dtype."""
    ours, theirs = map(torch_dist.read_tensors, (ours, theirs))
    assert sorted(ours) == sorted(theirs)
    for name, tensor in theirs.items():
        rows = slice(SIZES["vocab_size"] if "embedding" in name or "output_layer" in name else None)
        assert torch.equal(ours[name].to(tensor.dtype), tensor[rows]), name


def assert_same_change(cli, hf, adapter, expected):
    """Two PEFT adapters merge into the same model, which is not the base."""
    merged = [folder.with_name(f"{folder.name}-merged") for folder in (adapter, expected)]
    for folder, output in zip((adapter, expected), merged, strict=True):
        cli.ok("convert", hf, output, "--to_hf", "--adapters", folder, "--torch_dtype", "float32", "--exist_ok")
    first, second, base = map(read_tensors, (*merged, hf))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)
    assert any((first[name] - tensor).abs().max() > 1e-3 for name, tensor in base.items())

"""Tiny models, built and saved by transformers, with distinct random values everywhere."""

import hashlib
import json
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 12, "n_shared_experts": 2}
ROUTED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
SIGMOID = ROUTED | {"norm_topk_prob": True, "n_group": 3, "topk_group": 2, "num_nextn_predict_layers": 0}
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 14}
LATENT |= {"num_key_value_heads": 8}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}
GPT_OSS = EXPERTS | {"sliding_window": 5, "swiglu_limit": 1.5}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 10}
DELTA_NET |= {"linear_value_head_dim": 12, "linear_conv_kernel_dim": 3, "head_dim": 16, "full_attention_interval": 2}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2]}
MROPE = {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "num_heads": 4,
    "intermediate_size": 28,
    "patch_size": 3,
    "out_hidden_size": 32,
}
QWEN2_VISION = {"vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 12}}
QWEN35_VISION = {"vision_config": QWEN_TOWER | {"num_position_embeddings": 25}}
QWEN3_VISION = {"vision_config": QWEN35_VISION["vision_config"] | {"deepstack_visual_indexes": [0, 1]}}
SIGLIP = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 28}
SIGLIP |= {"image_size": 12, "patch_size": 3}


def two_ropes(**scaling):
    tables = {"full_attention": rope(**scaling), "sliding_attention": rope(40.0)}
    return {"rope_parameters": {kind: table["rope_parameters"] for kind, table in tables.items()}}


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
    "llama-short-llama3-rope": rope(
        **LLAMA3 | {"low_freq_factor": 1.5, "high_freq_factor": 3.0}, original_max_position_embeddings=32
    ),
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2-window": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen2-yarn": rope(**YARN),
    "qwen2-yarn-tuned": rope(**YARN, attention_factor=1.3, beta_fast=2.0, beta_slow=0.1, truncate=False),
    "qwen3": {},
    "qwen3-one-group": {"num_key_value_heads": 1, "attention_bias": True},
    "qwen3-yarn-mscale": rope(**YARN, mscale=2.0, mscale_all_dim=0.7),
    "mixtral": EXPERTS | {"intermediate_size": 24, "sliding_window": 9},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe-mixed": QWEN_EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_moe-attention-bias": QWEN_EXPERTS | {"attention_bias": True},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": MULTIPLIERS | EXPERTS | {"intermediate_size": 24, "tie_word_embeddings": True},
    "qwen2_moe": SHARED | {"mlp_only_layers": [1]},
    "deepseek_v2": LATENT
    | ROUTED
    | {"q_lora_rank": None, "rms_norm_eps": 1e-6}
    | rope(**YARN, mscale=0.7, mscale_all_dim=0.7),
    "deepseek_v2-groups": LATENT | ROUTED | {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2},
    "deepseek_v3": LATENT | SIGMOID | {"rms_norm_eps": 1e-6},
    "deepseek_v3-mtp": LATENT | SIGMOID | {"num_nextn_predict_layers": 2},
    "deepseek_v3-yarn": LATENT
    | SIGMOID
    | {"num_experts_per_tok": 3}
    | rope(**YARN, mscale=2.0, mscale_all_dim=0.7, beta_fast=2.0),
    "glm4_moe": SIGMOID | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe-mtp": SIGMOID | {"head_dim": 12, "num_nextn_predict_layers": 1, "first_k_dense_replace": 0},
    "glm4_moe_lite": LATENT | SIGMOID,
    "dots1": SIGMOID | {"sliding_window": 5, "max_window_layers": 2},
    "gpt_oss": GPT_OSS | rope(**YARN, truncate=False),
    "gpt_oss-square": GPT_OSS | {"intermediate_size": 32, "attention_bias": False},
    "minimax_m2": EXPERTS | {"intermediate_size": 24, "head_dim": 12, "rotary_dim": 6},
    "qwen3_next": DELTA_NET | SHARED,
    "qwen3_next-mtp": DELTA_NET | SHARED | {"mtp_num_hidden_layers": 1} | rope(**YARN, partial_rotary_factor=0.5),
    "qwen3_5_text": DELTA_NET | rope(**MROPE),
    "qwen3_5_moe_text": DELTA_NET | SHARED | rope(**MROPE),
    "glm4": {"head_dim": 12, "pad_token_id": 0},
    "olmoe": QWEN_EXPERTS | {"intermediate_size": 24, "head_dim": 4},  # transformers insists on hidden / heads
    "olmo2": {"attention_bias": True},
    "olmo3": WINDOWS | two_ropes(**YARN),
    "phi3": {"head_dim": 12, "sliding_window": 5, "pad_token_id": 0} | rope(partial_rotary_factor=0.5),
    "gemma2": {
        "sliding_window": 5,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 9} | two_ropes(rope_type="linear", factor=4.0),
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "gpt2": {"n_inner": 56, "layer_norm_epsilon": 1e-3, "attn_pdrop": 0.0},
    "qwen2_5_vl": QWEN2_VISION | {"num_attention_heads": 4, "head_dim": 8} | rope(mrope_section=[2, 1, 1]),
    "qwen3_vl": QWEN3_VISION | {"head_dim": 12, "tie_word_embeddings": True} | rope(mrope_section=[3, 2, 1]),
    "qwen3_vl_moe": QWEN3_VISION | QWEN_EXPERTS | rope(**YARN, mrope_section=[1, 1, 1]),
    "qwen3_5": QWEN35_VISION | DELTA_NET | rope(**MROPE),
    "qwen3_5_moe": QWEN35_VISION | DELTA_NET | SHARED | rope(**MROPE),
    "idefics3": {"vision_config": SIGLIP},
}
BALANCING_BIAS = "e_score_correction_bias"
FAMILY_VARIANTS = [name for name in VARIANTS if "-" not in name]
# CI splits these over ranks. Together they have every block, as tests/test_cover.py shows.
COVERING = ["deepseek_v2", "deepseek_v3-mtp", "deepseek_v3-yarn", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_oss"]
COVERING += ["granitemoe", "llama-short-llama3-rope", "minimax_m2", "olmo3", "qwen2-yarn-tuned", "qwen3_5_moe"]
COVERING += ["smollm3", "phi3", "qwen3_vl_moe"]  # The last two for their fused and transposed tensors.


def each_family():
    """The variants to split over ranks, each with whether CI leaves it out."""
    return [(name, name not in COVERING) for name in dict.fromkeys([*FAMILY_VARIANTS, *COVERING])]


def parallel_sizes(variant, **sizes):
    """Megatron cannot split experts that have biases."""
    return sizes | ({"expert_tensor_parallel_size": 1} if variant.startswith("gpt_oss") else {})


def tiny_config(variant, **changes):
    settings = deepcopy(SIZES | rope() | VARIANTS[variant] | changes)
    if vision := settings.pop("vision_config", None):
        tied = settings.setdefault("tie_word_embeddings", False)
        settings = {
            "text_config": settings,
            "vision_config": vision,
            "image_token_id": 202,
            "tie_word_embeddings": tied,
        }
    return AutoConfig.for_model(variant.partition("-")[0], **settings)


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.3 * values if "norm" in name else 0.2 * values)
        for name, buffer in model.named_buffers():
            if name.endswith(BALANCING_BIAS):
                buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
    return model


def save_tiny(folder, variant, dtype=torch.bfloat16, auto_class=AutoModelForCausalLM, **changes):
    settings = VARIANTS[variant] | changes
    auto_class = AutoModelForImageTextToText if "vision_config" in settings else auto_class
    model = randomise(auto_class.from_config(tiny_config(variant, **changes))).to(dtype)
    # As published, these two have fused experts, and the second has them transposed.
    model.save_pretrained(folder, save_original_format=variant not in ("qwen3_5_moe", "qwen3_vl_moe"))
    if variant == "qwen3_vl_moe":
        edit_tensors(folder, lambda ts: ts.update({n: t.mT.contiguous() for n, t in ts.items() if ".experts." in n}))
    if count := settings.get("num_nextn_predict_layers") or settings.get("mtp_num_hidden_layers"):
        edit_tensors(folder, lambda tensors: add_mtp_layers(tensors, count, "mtp_num_hidden_layers" in settings))
    if any(name.endswith(BALANCING_BIAS) for name in read_tensors(folder)):
        edit_tensors(folder, widen_balancing_biases)
    return folder


def widen_balancing_biases(tensors):
    """To float32 as in the published models, with values that bfloat16 cannot hold."""
    tensors |= {name: tensor.float() * 1.001 for name, tensor in tensors.items() if name.endswith(BALANCING_BIAS)}


def mtp_names(in_module, n):
    """The published names of an MTP layer, and of its two input norms, its projection and its final norm."""
    if in_module:
        return f"mtp.layers.{n}.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
    layer = f"model.layers.{SIZES['num_hidden_layers'] + n}."
    return layer, [layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]


def add_mtp_layers(tensors, count, in_module):
    """transformers has no such layers. Each is shaped like the decoder's last."""
    generator, hidden = torch.Generator().manual_seed(2), SIZES["hidden_size"]
    last, dtype = f".layers.{SIZES['num_hidden_layers'] - 1}.", tensors["lm_head.weight"].dtype
    block = {name.partition(last)[2]: tensor.shape for name, tensor in tensors.items() if last in name}
    for n in range(count):
        layer, around = mtp_names(in_module, n)
        shapes = {layer + name: shape for name, shape in block.items()}
        shapes |= {f"{name}.weight": (hidden,) if "norm" in name else (hidden, 2 * hidden) for name in around}
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            tensors[name] = (1 + 0.3 * values if "norm" in name else 0.2 * values).to(dtype)
        if not in_module:
            tensors[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()


def tokens(length=16, batch=2):
    return torch.randint(SIZES["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(1))


def load_model(folder, auto_class=AutoModelForCausalLM):
    """In float32, and only if transformers finds exactly the tensors that it expects."""
    if "vision_config" in read_json(Path(folder) / "config.json"):
        auto_class = AutoModelForImageTextToText
    model, info = auto_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if getattr(model.config, "num_nextn_predict_layers", 0):
        inside = tuple(f"model.layers.{n}." for n in range(model.config.num_hidden_layers))
        info["unexpected_keys"] = [k for k in info["unexpected_keys"] if k.startswith(inside) or ".layers." not in k]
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

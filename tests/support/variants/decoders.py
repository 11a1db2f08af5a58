"""Tiny models whose layers have attention and an MLP."""

from tests.support.variants.sizes import (
    EXPERTS,
    GPT_OSS,
    LATENT,
    LLAMA3,
    MULTIPLIERS,
    QWEN_EXPERTS,
    ROUTED,
    SHARED,
    SIGMOID,
    WINDOWS,
    YARN,
    rope,
    two_ropes,
)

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
}
COVERING = ["deepseek_v2", "deepseek_v3-mtp", "deepseek_v3-yarn", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_oss"]
COVERING += ["granitemoe", "llama-short-llama3-rope", "minimax_m2", "olmo3", "qwen2-yarn-tuned", "smollm3"]
COVERING += ["phi3"]  # For its fused tensors.
MAKERS = {}

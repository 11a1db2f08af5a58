"""Tiny models whose layers have attention and an MLP."""

from tests.support.variants import described
from tests.support.variants.makers import Alias, Described, Step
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

FULL_FIRST = ["full_attention", *["sliding_attention"] * 3]
LONGROPE = rope(rope_type="longrope", short_factor=[1.1, 1.7], long_factor=[2.3, 5.0])
ERNIE = {"moe_num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
INDEXER = {"index_n_heads": 12, "index_head_dim": 10, "index_topk": 5}  # Few heads would leave many scores at zero.
GEMMA4 = WINDOWS | {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16}
GEMMA4 |= {"rope_parameters": None, "final_logit_softcapping": 3.0}
LAYER_INPUTS = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 203}
GEMMA4_MOE = QWEN_EXPERTS | {"enable_moe_block": True, "top_k_experts": 3, "hidden_size_per_layer_input": 0}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
LLAMA4 = EXPERTS | {"intermediate_size": 24, "intermediate_size_mlp": 56, "interleave_moe_layer_step": 2}
LLAMA4 |= {"attention_chunk_size": 6, "floor_scale": 4, "no_rope_layer_interval": 2}
MIMO = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "num_key_value_heads": 2}
MIMO |= {"head_dim": 12, "v_head_dim": 10, "sliding_window": 5, "rope_parameters": None}
STEP = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "share_expert_dim": 20}
STEP |= WINDOWS | {"num_sliding_attention_heads": 12, "head_dim": 8, "moe_router_scaling_factor": 3.0}
STEP |= {"moe_layers_enum": "2,3", "swiglu_limits": [0, 0, 0, 1.5], "swiglu_limits_shared": [0, 0.7, 0, 2.5]}
STEP |= two_ropes(**LLAMA3, original_max_position_embeddings=32, partial_rotary_factor=0.5)


def puzzle(group, width):
    attention = {"n_heads_in_group": group, "no_op": not group}
    return {"attention": attention, "ffn": {"ffn_mult": width, "no_op": not width}}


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
    "phi3-longrope": {"head_dim": 4, "pad_token_id": 0, "original_max_position_embeddings": 8} | LONGROPE,
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": ERNIE | {"moe_layer_end_index": 2},
    "ernie4_5_moe-mtp": ERNIE | {"num_nextn_predict_layers": 1, "tie_word_embeddings": False},
    "hy_v3": QWEN_EXPERTS,
    "hy_v3-mtp": QWEN_EXPERTS | {"num_nextn_predict_layers": 1},
    "sarvam_moe": SIGMOID | {"head_dim": 12, "attention_bias": True} | rope(partial_rotary_factor=0.5),
    "bailing_moe-mtp": SIGMOID | {"head_dim": 12, "num_nextn_predict_layers": 1} | rope(partial_rotary_factor=0.5),
    "sarvam_mla": LATENT | SIGMOID | {"q_lora_rank": None} | rope(**YARN, mscale=1.0, mscale_all_dim=1.0),
    "mimo-mtp": {"num_nextn_predict_layers": 1},
    "internlm2": {"head_dim": 4, "bias": False},  # It has no setting for head_dim.
    "internlm3": {},
    "nemotron_nas": {"block_configs": [puzzle(2, 1.3), puzzle(None, 13.0), puzzle(4, None), puzzle(2, 13.0)]},
    "seed_oss": {"attention_dropout": 0.0, "residual_dropout": 0.0},
    "exaone4": {"sliding_window": 5},
    "exaone_moe": QWEN_EXPERTS | {"sliding_window": 5},
    "exaone_moe-mtp": QWEN_EXPERTS | {"sliding_window": 5, "layer_types": FULL_FIRST, "num_nextn_predict_layers": 1},
    "ministral3": rope(**YARN | {"original_max_position_embeddings": 4}, llama_4_scaling_beta=0.3),
    "gemma": {},
    "nemotron": {"head_dim": 12, "norm_eps": 1e-3},
    "deepseek_v32": LATENT | SIGMOID | INDEXER | rope(**YARN, mscale=1.0, mscale_all_dim=1.0),
    "glm_moe_dsa": LATENT | SIGMOID | INDEXER | {"index_topk_pattern": "FSFS"},
    "glm_moe_dsa-mtp": LATENT | SIGMOID | INDEXER | {"num_nextn_predict_layers": 1},
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True} | LAYER_INPUTS,
    "gemma4_text-moe": GEMMA4 | GEMMA4_MOE,
    "llama4_text": LLAMA4 | {"num_experts_per_tok": 1},
    "llama4_text-top3": LLAMA4 | {"use_qk_norm": False, "attn_temperature_tuning": False, "attention_chunk_size": 64},
    "mimo_v2_flash": MIMO,
    "mimo_v2_flash-mtp": MIMO
    | {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"], "num_nextn_predict_layers": 2},
    "step3p5": STEP,
    "step3p5-mtp": STEP | {"num_nextn_predict_layers": 2, "mtp_layer_types": ["sliding_attention"] * 2},
}
COVERING = ["deepseek_v2", "deepseek_v3-mtp", "gemma2", "gemma3_text", "gpt2", "gpt_oss"]
COVERING += ["granitemoe", "llama-short-llama3-rope", "minimax_m2", "olmo3", "qwen2-yarn-tuned"]
COVERING += ["ernie4_5_moe-mtp", "gemma4_text", "gemma4_text-moe", "glm_moe_dsa", "llama4_text", "mimo_v2_flash"]
COVERING += ["deepseek_v32", "phi3-longrope", "step3p5-mtp"]
# What makes a block that counts from the start of a row wait for longer rows than the tests'.
WITHIN_REACH = {
    "llama4_text": {"attention_chunk_size": 64, "floor_scale": 64},
    "ministral3": rope(**YARN | {"original_max_position_embeddings": 32}, llama_4_scaling_beta=0.3),
    "phi3-longrope": {"original_max_position_embeddings": 48},
}
WITHIN_REACH |= {"llama4": WITHIN_REACH["llama4_text"], "mistral3": WITHIN_REACH["ministral3"]}
MAKERS = {
    "bailing_moe": Alias("bailing_moe", "sarvam_moe"),
    "mimo": Alias("mimo", "qwen2"),
    "nemotron_nas": Described("nemotron-nas"),
    "step3p5": Step(),
}
described.register()

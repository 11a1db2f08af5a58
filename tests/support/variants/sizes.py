"""The settings that several tiny models share."""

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


def two_ropes(**scaling):
    tables = {"full_attention": rope(**scaling), "sliding_attention": rope(40.0)}
    return {"rope_parameters": {kind: table["rope_parameters"] for kind, table in tables.items()}}


def rope(theta=500.0, **scaling):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **scaling}}

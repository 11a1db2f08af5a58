from collections.abc import Iterator

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.families.glm4_moe import Glm4Moe
from mcore_bridge.mapping.rules import Rule


class SarvamMoe(Glm4Moe):
    model_type = "sarvam_moe"
    model_class = "SarvamMoEForCausalLM"
    defaults = {
        **Glm4Moe.defaults,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 8e6,
        "partial_rotary_factor": 1.0,
        "use_qk_norm": True,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1024,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 0,
    }
    synonyms = {
        "num_shared_experts": "n_shared_experts",
        "use_qkv_bias": "attention_bias",
        "num_mtp_layers": "num_nextn_predict_layers",
        "score_function": "scoring_func",
    }
    renamed = {
        "word_embeddings": "embed_tokens",
        "attention.dense": "self_attn.o_proj",
        "attention.query_layernorm": "self_attn.q_norm",
        "attention.key_layernorm": "self_attn.k_norm",
        "gate.expert_bias": "gate.e_score_correction_bias",
    }
    qkv_apart_in_memory = "attention.query_key_value"
    mtp = mtp.WITHOUT_COPIES

    def read(self, config: Config) -> Architecture:
        config.insist("use_bias", False)
        config.insist("moe_router_enable_expert_bias", True)
        config.insist("moe_shared_expert_intermediate_size", config.count("moe_intermediate_size"))
        return super().read(config)

    def embedding(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.embedding(model, f"{self.prefix}word_embeddings")

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        arch, qkv = layer.arch, blocks.fused_qkv(layer, "attention.query_key_value")
        out = layer.linear("attention.dense", arch.hidden_size, arch.heads * arch.head_dim)
        rules = blocks.attention(layer, "attention", qkv=qkv, out=out)
        return blocks.with_names(rules, q_norm="query_layernorm", k_norm="key_layernorm")

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate", balancing_bias="mlp.gate.expert_bias")
        yield from blocks.separate_experts(layer, "mlp.experts")
        yield from blocks.shared_expert(layer, "mlp.shared_experts")

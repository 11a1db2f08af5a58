from collections.abc import Iterator

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, listed_sparse_layers
from mcore_bridge.architecture.latent import latent_attention, with_latent_attention
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.mapping.rules import Rule


class Glm4MoeLite(Family):
    model_type = "glm4_moe_lite"
    model_class = "Glm4MoeLiteForCausalLM"
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
        "norm_topk_prob": True,
    }
    mtp = mtp.AFTER_THE_DECODER

    def read(self, config: Config) -> Architecture:
        arch = with_latent_attention(super().read(config), config)
        return with_sigmoid_experts(
            arch, config.overridden(first_k_dense_replace=1), listed_sparse_layers(arch, config)
        )

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return latent_attention(layer)

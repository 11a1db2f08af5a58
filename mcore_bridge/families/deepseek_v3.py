from collections.abc import Iterator
from typing import Any

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family
from mcore_bridge.architecture.latent import latent_attention, with_latent_attention, write_latent_attention
from mcore_bridge.architecture.routing import with_sigmoid_experts, write_routed_experts
from mcore_bridge.mapping.rules import Rule


class DeepseekV3(Family):
    model_type = "deepseek_v3"
    model_class = "DeepseekV3ForCausalLM"
    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }
    mtp = mtp.AFTER_THE_DECODER

    def read(self, config: Config) -> Architecture:
        return with_sigmoid_experts(with_latent_attention(super().read(config), config), config)

    def write(self, arch: Architecture) -> dict[str, Any]:
        own = {"norm_topk_prob": True, "num_nextn_predict_layers": arch.mtp_layers}
        return super().write(arch) | write_latent_attention(arch) | write_routed_experts(arch) | own

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return latent_attention(layer)


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"
    runs_as = "deepseek_v3"

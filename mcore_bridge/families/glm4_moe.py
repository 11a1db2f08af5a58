from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family
from mcore_bridge.architecture.routing import with_sigmoid_experts, write_routed_experts


class Glm4Moe(Family):
    model_type = "glm4_moe"
    model_class = "Glm4MoeForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }
    partial_rope = True
    mtp = mtp.AFTER_THE_DECODER

    def read(self, config: Config) -> Architecture:
        arch = replace(super().read(config), qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))
        return with_sigmoid_experts(arch, config)

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | {
            **write_routed_experts(arch),
            "norm_topk_prob": True,
            "attention_bias": arch.qkv_bias,
            "use_qk_norm": arch.qk_norm,
            "num_nextn_predict_layers": arch.mtp_layers,
        }

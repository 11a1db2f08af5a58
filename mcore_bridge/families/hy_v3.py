from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, listed_sparse_layers, with_attention_bias
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.mapping.rules import Rule


class HyV3(Family):
    model_type = "hy_v3"
    model_class = "HYV3ForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11158840.0,
        "num_experts": 192,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 1536,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.826,
        "norm_topk_prob": True,
    }
    synonyms = {
        "num_local_experts": "num_experts",
        "num_shared_experts": "n_shared_experts",
        "router_scaling_factor": "routed_scaling_factor",
    }
    renamed = {
        "mlp.router.gate": "mlp.gate",
        "mlp.expert_bias": "mlp.e_score_correction_bias",
        "shared_mlp": "shared_experts",
    }
    mtp = mtp.WITHOUT_COPIES

    def read(self, config: Config) -> Architecture:
        config.insist("mlp_bias", False)
        for key in ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"):
            config.require(key, True)  # Switches of the model's own code, which transformers takes to be on.
        arch = replace(with_attention_bias(super().read(config), config), qk_norm=True)
        return with_sigmoid_experts(arch, config, listed_sparse_layers(arch, config))

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.router.gate", balancing_bias="mlp.expert_bias")
        yield from blocks.separate_experts(layer, "mlp.experts")
        yield from blocks.shared_expert(layer, "mlp.shared_mlp")

from collections.abc import Iterator
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Routing
from mcore_bridge.architecture.family import Family
from mcore_bridge.architecture.latent import latent_attention, with_latent_attention, write_latent_attention
from mcore_bridge.architecture.routing import read_groups, with_routed_experts, write_routed_experts
from mcore_bridge.mapping.rules import Rule


class DeepseekV2(Family):
    model_type = "deepseek_v2"
    model_class = "DeepseekV2ForCausalLM"
    defaults = {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
    }

    def read(self, config: Config) -> Architecture:
        config.insist("mlp_bias", False)
        config.require("scoring_func", "softmax")
        config.require("norm_topk_prob", False)  # transformers ignores it, and DeepSeek's own code does not.
        config.require("topk_method", "greedy", "group_limited_greedy")
        groups = read_groups(config, judged_by=1) if config.get("topk_method") == "group_limited_greedy" else None
        return with_routed_experts(with_latent_attention(super().read(config), config), config, Routing(groups=groups))

    def write(self, arch: Architecture) -> dict[str, Any]:
        method = "group_limited_greedy" if arch.moe and arch.moe.routing.groups else "greedy"
        return super().write(arch) | write_latent_attention(arch) | write_routed_experts(arch) | {"topk_method": method}

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return latent_attention(layer)

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Norms, Scores
from mcore_bridge.architecture.delta_net import with_delta_net, write_delta_net
from mcore_bridge.architecture.family import Family, sparse_layers
from mcore_bridge.families.qwen2_moe import with_gated_shared_expert, write_gated_shared_expert
from mcore_bridge.mapping.rules import Rule


class HybridQwen(Family):
    """Gated attention in some layers, and the gated delta net in the others."""

    defaults = {
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    partial_rope = True
    mtp = mtp.IN_A_MODULE
    delta_net_by_head = True

    def read(self, config: Config) -> Architecture:
        config.insist("attention_bias", False)
        config.insist("attn_output_gate", True)
        config.insist("mtp_num_hidden_layers", 0, 1)  # More would share one projection, which Megatron's do not.
        arch = super().read(config)
        arch = replace(arch, qk_norm=True, norms=Norms(zero_centered=True), scores=Scores(output_gate=True))
        return with_delta_net(arch, config, self.delta_net_by_head)

    def write(self, arch: Architecture) -> dict[str, Any]:
        own = write_delta_net(arch) | {"mtp_num_hidden_layers": arch.mtp_layers}
        return super().write(arch) | own | (write_gated_shared_expert(arch) if arch.moe else {})

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate")
        yield from self.routed_experts(layer)
        yield from blocks.shared_expert(layer, "mlp.shared_expert")

    def routed_experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.separate_experts(layer, "mlp.experts")


class Qwen3Next(HybridQwen):
    model_type = "qwen3_next"
    model_class = "Qwen3NextForCausalLM"
    defaults = {
        **HybridQwen.defaults,
        "num_key_value_heads": 2,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        return with_gated_shared_expert(arch, config, sparse_layers(arch, config), config.flag("norm_topk_prob", True))

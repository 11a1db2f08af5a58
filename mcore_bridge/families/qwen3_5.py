from mcore_bridge.families import blocks
from mcore_bridge.families.architecture import (
    Architecture,
)
from mcore_bridge.families.config import Config
from mcore_bridge.families.delta_net import Inputs, inputs_by_part
from mcore_bridge.families.qwen2_moe import with_gated_shared_expert
from mcore_bridge.families.qwen3_next import HybridQwen
from mcore_bridge.families.rope import Rope, read_rope, rope_table


class Qwen35Text(HybridQwen):
    model_type = "qwen3_5_text"
    model_class = "Qwen3_5ForCausalLM"
    defaults = {**HybridQwen.defaults, "num_key_value_heads": 4}
    aliases = {r"^model\.language_model\.": "model."}

    def read_rope(self, config: Config) -> Rope:
        """Text has the same position on all three of the multimodal rope's axes, which makes it the plain one."""
        return read_rope(config, rope_table(config).without("mrope_section"), partial=True)

    def delta_net_inputs(self, layer: blocks.Scope) -> Inputs:
        return inputs_by_part(layer, "linear_attn")


class Qwen35MoeText(Qwen35Text):
    model_type = "qwen3_5_moe_text"
    model_class = "Qwen3_5MoeForCausalLM"
    defaults = {
        **HybridQwen.defaults,
        "num_key_value_heads": 2,
        "intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        return with_gated_shared_expert(arch, config, list(range(arch.layers)), normalize=True)

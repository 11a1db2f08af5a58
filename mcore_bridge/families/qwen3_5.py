from collections.abc import Iterator

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Tower
from mcore_bridge.architecture.encoders import qwen3_tower
from mcore_bridge.architecture.rope import Rope, read_text_rope
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.families.qwen2_moe import with_gated_shared_expert
from mcore_bridge.families.qwen3_next import HybridQwen
from mcore_bridge.mapping.rules import Rule


class Qwen35Text(HybridQwen):
    model_type = "qwen3_5_text"
    model_class = "Qwen3_5ForCausalLM"
    defaults = {**HybridQwen.defaults, "num_key_value_heads": 4}
    aliases = {r"^model\.language_model\.": "model."}
    delta_net_by_head = False

    def read_rope(self, config: Config) -> Rope:
        return read_text_rope(config, partial=True)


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


class Qwen35(VisionFamily, Qwen35Text):
    model_type = "qwen3_5"
    model_class = "Qwen3_5ForConditionalGeneration"
    decoders = (Qwen35Text,)
    aliases = {}

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        config.section("vision_config").insist("deepstack_visual_indexes", [])
        config = config.with_defaults({"image_token_id": 248056})
        return qwen3_tower(config, text, arch, taps=[], sections=[11, 11, 10])


class Qwen35Moe(Qwen35, Qwen35MoeText):
    model_type = "qwen3_5_moe"
    model_class = "Qwen3_5MoeForConditionalGeneration"
    decoders = (Qwen35MoeText,)

    def routed_experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        """The release fuses all but those of the MTP layer."""
        if layer.layer is None:
            return super().routed_experts(layer)
        return blocks.fused_experts(layer, "mlp.experts.gate_up_proj", "mlp.experts.down_proj")

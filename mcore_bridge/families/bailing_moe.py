from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.rope import rope_table
from mcore_bridge.families.sarvam_moe import SarvamMoe


class BailingMoe(SarvamMoe):
    """Ling 2.0 and Ring 2.0. Their own code holds the tensors as the files do."""

    model_type = "bailing_moe"
    model_class = "BailingMoeV2ForCausalLM"
    runs_as = "sarvam_moe"
    renamed = {}
    qkv_apart_in_memory = ""

    def architecture(self, config: Config) -> Architecture:
        if any(str(name).startswith("BailingMoeFor") for name in config.items("architectures")):
            config.refuse("architectures", f"That is Ling's first generation. Supported: {self.model_class}.")
        for key in ("partial_rotary_factor", "rope_theta", "routed_scaling_factor", "n_group", "topk_group"):
            rope_table(config).with_defaults(config.values).number(key)  # The releases' code differs in its defaults.
        return super().architecture(config)

    def read(self, config: Config) -> Architecture:
        config.require("norm_head", False)
        config.require("use_sliding_window", False)
        return super().read(config)


class BailingMoeV2(BailingMoe):
    model_type = "bailing_moe_v2"

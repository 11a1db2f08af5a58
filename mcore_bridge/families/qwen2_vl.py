from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Tower
from mcore_bridge.architecture.encoders import IN_PATCHES, patch_of, patch_tower
from mcore_bridge.architecture.rope import Rope, read_text_rope
from mcore_bridge.architecture.towers import Modules, axes_in_sections, biased, gated_mlp, known, mlp, plain, stack
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.families.qwen2 import Qwen2

_TOWER = {**IN_PATCHES, "depth": 32, "patch_size": 14}


class Qwen2VL(VisionFamily, Qwen2):
    model_type = "qwen2_vl"
    model_class = "Qwen2VLForConditionalGeneration"
    defaults = {
        **Qwen2.defaults,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    }
    prefix = "model."
    aliases = {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."}
    module_prefixes = {r"^model\.": "model.language_model.", r"^visual\.": "model.visual."}
    decoders = (Qwen2,)
    section_may_tie = True

    def read_rope(self, config: Config) -> Rope:
        return read_text_rope(config)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        vision, hidden, norm, block_mlp = self.read_vision(config.section("vision_config"))
        merged = hidden * vision.count("spatial_merge_size") ** 2
        attention = {"qkv": biased(3 * hidden, hidden), "proj": biased(hidden, hidden)}
        visual = {
            "patch_embed.proj": plain(hidden, *patch_of(vision)),
            "blocks": stack(vision.count("depth"), {"norm{1,2}": norm, "attn": attention, "mlp": block_mlp}),
            "merger": {"ln_q": norm, "mlp.0": biased(merged, merged), "mlp.2": biased(arch.hidden_size, merged)},
        }
        return patch_tower(config, vision, "", visual, axes_in_sections(text, arch, [16, 24, 24]))

    def read_vision(self, section: Config) -> tuple[Config, int, Modules, Modules]:
        """The tower's settings, its width, its norm and its MLP."""
        vision = known(section, **_TOWER, embed_dim=1280, mlp_ratio=4, hidden_act="quick_gelu")
        hidden = vision.count("embed_dim")
        return vision, hidden, biased(hidden), mlp(hidden, hidden * vision.count("mlp_ratio"))


class Qwen25VL(Qwen2VL):
    model_type = "qwen2_5_vl"
    model_class = "Qwen2_5_VLForConditionalGeneration"

    def read_vision(self, section: Config) -> tuple[Config, int, Modules, Modules]:
        own = {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 4}
        vision = known(section, **_TOWER, **own, hidden_size=3584, intermediate_size=3420, hidden_act="silu")
        hidden = vision.count("hidden_size")
        return vision, hidden, plain(hidden), gated_mlp(hidden, vision.count("intermediate_size"), bias=True)

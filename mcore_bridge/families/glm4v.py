from typing import ClassVar

from mcore_bridge.architecture import mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Tower
from mcore_bridge.architecture.encoders import IN_PATCHES, patch_of, patch_tower, patches_in
from mcore_bridge.architecture.rope import Rope, read_text_rope
from mcore_bridge.architecture.towers import axes_in_sections, biased, gated_mlp, known, plain, stack
from mcore_bridge.architecture.vision_family import VisionFamily, mtp_under
from mcore_bridge.families.glm4 import Glm4
from mcore_bridge.families.glm4_moe import Glm4Moe

_TOWER = {**IN_PATCHES, "depth": 24, "hidden_size": 1536, "num_heads": 12, "image_size": 336, "patch_size": 14}
_TOWER |= {"out_hidden_size": 4096, "intermediate_size": 13696, "rms_norm_eps": 1e-5}


class GlmVision(VisionFamily):
    section_may_tie = True
    image_token: ClassVar[int]

    def read_rope(self, config: Config) -> Rope:
        return read_text_rope(config, partial=True)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        vision = known(config.section("vision_config"), **_TOWER, hidden_act="silu", attention_bias=False)
        hidden, out, merged = map(vision.count, ("hidden_size", "out_hidden_size", "spatial_merge_size"))
        qkv = biased(3 * hidden, hidden, when=vision.flag("attention_bias"))
        attention = {"qkv": qkv, "proj": plain(hidden, hidden)}
        block = {"norm{1,2}": plain(hidden), "attn": attention, "mlp": gated_mlp(hidden, out)}
        merger = gated_mlp(out, vision.count("intermediate_size"))
        visual = {
            "patch_embed.proj": biased(hidden, *patch_of(vision)),
            "embeddings.position_embedding": plain(patches_in(vision), hidden),
            "blocks": stack(vision.count("depth"), block),
            "post_{conv_,}layernorm": plain(hidden),
            "downsample": biased(out, hidden, merged, merged),
            "merger": {"proj": plain(out, out), "post_projection_norm": biased(out), **merger},
        }
        axes = axes_in_sections(text, arch, [8, 12, 12])
        return patch_tower(config, vision, "model.", visual, axes, self.image_token)


class Glm4v(GlmVision, Glm4):
    model_type = "glm4v"
    model_class = "Glm4vForConditionalGeneration"
    defaults = {
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
    }
    decoders = (Glm4,)
    image_token = 151343

    def read(self, config: Config) -> Architecture:
        config.insist("attention_bias", True)
        return super().read(config)


class Glm4vMoe(GlmVision, Glm4Moe):
    model_type = "glm4v_moe"
    model_class = "Glm4vMoeForConditionalGeneration"
    defaults = {**Glm4Moe.defaults, "max_position_embeddings": 65536, "attention_bias": True}
    defaults |= {"num_nextn_predict_layers": 0, "router_aux_loss_coef": 1e-4}
    mtp = mtp_under(GlmVision.prefix, mtp.AFTER_THE_DECODER)
    decoders = (Glm4Moe,)
    image_token = 151363

    def read(self, config: Config) -> Architecture:
        config.insist("use_qk_norm", False)
        return super().read(config)

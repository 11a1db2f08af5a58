from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.towers import Modules, biased, known, mlp, plain, stack, tensors_of, two_counts
from mcore_bridge.architecture.vision_family import NestedFamily
from mcore_bridge.families.gpt_oss import GptOss
from mcore_bridge.families.llama import Llama
from mcore_bridge.families.qwen2 import Qwen2
from mcore_bridge.families.qwen3 import Qwen3
from mcore_bridge.families.qwen3_moe import Qwen3Moe

_SIZES = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_IMAGE = {"image_size": [448, 448], "patch_size": [14, 14], "num_channels": 3}
_PARTS = {"attention_bias": False, "use_qk_norm": False, "use_mask_token": False, "use_mean_pooling": True}
_POSITIONS = "use_absolute_position_embeddings"
_OTHERS = {_POSITIONS: True, "norm_type": "layer_norm", "layer_norm_eps": 1e-6, "hidden_act": "gelu"}
_FEATURES = {"vision_feature_layer": -1, "vision_feature_select_strategy": "default", "projector_hidden_act": "gelu"}


class InternVL(NestedFamily):
    model_type = "internvl"
    model_class = "InternVLForConditionalGeneration"
    decoders = (Qwen2, Qwen3, Qwen3Moe, GptOss, Llama)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        (section := config.section("vision_config")).insist("model_type", "internvl_vision")
        vision = known(section, **_SIZES, **_IMAGE, **_PARTS, **_OTHERS)
        outer, hidden = known(config, **_FEATURES, downsample_ratio=0.5), vision.count("hidden_size")
        if not 1e-3 < outer.number("downsample_ratio") <= 1:
            outer.refuse("downsample_ratio", "It must be a fraction, such as 0.5.")
        channels, merged = vision.count("num_channels"), int(1 / outer.number("downsample_ratio")) ** 2
        image, patch = two_counts(vision, "image_size"), two_counts(vision, "patch_size")
        patches = (image[0] // patch[0]) * (image[1] // patch[1])
        layer: Modules = {
            "lambda_{1,2}": (hidden,),
            "attention.{q,k,v}_proj": biased(hidden, hidden, when=vision.flag("attention_bias")),
            "attention.projection_layer": biased(hidden, hidden),
            "attention.{q,k}_norm": plain(hidden) if vision.flag("use_qk_norm") else None,
            "mlp": mlp(hidden, vision.count("intermediate_size")),
            "layernorm_{before,after}": biased(hidden, when=vision.get("norm_type") == "layer_norm"),
        }
        embeddings: Modules = {
            "{cls,mask}_token" if vision.flag("use_mask_token") else "cls_token": (1, 1, hidden),
            "position_embeddings": (1, patches + 1, hidden) if vision.flag(_POSITIONS) else None,
            "patch_embeddings.projection": biased(hidden, channels, *patch),
        }
        modules = {
            "vision_tower.embeddings": embeddings,
            "vision_tower.encoder.layer": stack(vision.count("num_hidden_layers"), layer),
            "vision_tower.layernorm": None if vision.flag("use_mean_pooling") else biased(hidden),
            "multi_modal_projector.layer_norm": biased(hidden * merged),
            "multi_modal_projector.linear_1": biased(arch.hidden_size, hidden * merged),
            "multi_modal_projector.linear_2": biased(arch.hidden_size, arch.hidden_size),
        }
        sample, token = SampleImage((1, channels, *image), patches // merged), config.count("image_token_id", 151667)
        return Tower("", tensors_of(modules), token, (), sample, config.values, {**vision.values, **outer.values})

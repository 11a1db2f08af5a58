from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.towers import biased, gated_mlp, known, plain, stack, tensors_of
from mcore_bridge.architecture.vision_family import NestedFamily
from mcore_bridge.families.ministral3 import Ministral3
from mcore_bridge.families.mistral import Mistral

_PIXTRAL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_PROJECTOR = {"spatial_merge_size": 2, "vision_feature_layer": -1, "multimodal_projector_bias": False}


class Mistral3(NestedFamily):
    model_type = "mistral3"
    model_class = "Mistral3ForConditionalGeneration"
    decoders = (Mistral, Ministral3)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        (section := config.section("vision_config")).insist("model_type", "pixtral")
        usual = 14 if config.get("vision_config") is None else 16
        vision = known(section, **_PIXTRAL, patch_size=usual, num_channels=3, hidden_act="gelu", rope_theta=1e4)
        outer = known(config, **_PROJECTOR, projector_hidden_act="gelu", image_token_index=10)
        hidden, patch, channels = map(vision.count, ("hidden_size", "patch_size", "num_channels"))
        merged, bias = outer.count("spatial_merge_size"), outer.flag("multimodal_projector_bias")
        taps = len(chosen) if isinstance(chosen := outer.get("vision_feature_layer"), tuple) else 1
        layer = {
            "{attention,ffn}_norm": plain(hidden),
            "attention.{q,k,v,o}_proj": plain(hidden, hidden),
            "feed_forward": gated_mlp(hidden, vision.count("intermediate_size")),
        }
        modules = {
            "vision_tower.patch_conv": plain(hidden, channels, patch, patch),
            "vision_tower.ln_pre": plain(hidden),
            "vision_tower.transformer.layers": stack(vision.count("num_hidden_layers"), layer),
            "multi_modal_projector.norm": plain(hidden),
            "multi_modal_projector.patch_merger.merging_layer": plain(hidden, hidden * merged**2),
            "multi_modal_projector.linear_1": biased(arch.hidden_size, hidden * taps, when=bias),
            "multi_modal_projector.linear_2": biased(arch.hidden_size, arch.hidden_size, when=bias),
        }
        size = 2 * merged * patch, 3 * merged * patch
        sample, token = SampleImage((1, channels, *size), 6, size, "image_sizes"), outer.count("image_token_index")
        return Tower("", tensors_of(modules), token, (), sample, config.values, {**vision.values, **outer.values})

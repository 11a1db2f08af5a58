from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.encoders import patches_in, square_image
from mcore_bridge.architecture.towers import Modules, biased, known, mlp, plain, stack, tensors_of
from mcore_bridge.architecture.vision_family import NestedFamily
from mcore_bridge.families.llama4_text import Llama4Text

_SIZES = {"hidden_size": 768, "intermediate_size": 5632, "num_hidden_layers": 34, "num_attention_heads": 16}
_IMAGE = {"image_size": 448, "patch_size": 14, "num_channels": 3, "rope_theta": 1e4, "pixel_shuffle_ratio": 0.5}
_PROJECTOR = {"projector_input_dim": 4096, "projector_output_dim": 4096, "vision_output_dim": 7680}


class Llama4(NestedFamily, Llama4Text):
    model_type = "llama4"
    model_class = "Llama4ForConditionalGeneration"
    module_prefixes = {}
    decoders = (Llama4Text,)

    def architecture(self, config: Config) -> Architecture:
        return super().architecture(config.without("tie_word_embeddings"))  # Only the language model's own counts.

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        vision = known(config.section("vision_config"), **_SIZES, **_IMAGE, **_PROJECTOR)
        hidden, size, inner, outer, features = map(vision.count, ("hidden_size", "intermediate_size", *_PROJECTOR))
        if not 1e-3 < (ratio := vision.number("pixel_shuffle_ratio")) <= 1:
            vision.refuse("pixel_shuffle_ratio", "It must be a fraction, such as 0.5.")
        layer = {
            "{input,post_attention}_layernorm": biased(hidden),
            "self_attn.{q,k,v,o}_proj": biased(hidden, hidden),
            "mlp": mlp(hidden, size),
        }
        encoder: Modules = {
            "patch_embedding.linear": plain(hidden, vision.count("num_channels") * vision.count("patch_size") ** 2),
            "class_embedding": (hidden,),
            "positional_embedding_vlm": (patches_in(vision) + 1, hidden),
            "layernorm_{pre,post}": biased(hidden),
            "model.layers": stack(vision.count("num_hidden_layers"), layer),
            "vision_adapter.mlp": {"fc1": plain(inner, size), "fc2": plain(outer, outer)},
        }
        modules = {"vision_model": encoder, "multi_modal_projector.linear_1": plain(arch.hidden_size, features)}
        sample = SampleImage(square_image(vision), round(patches_in(vision) * ratio**2))
        token = known(config, image_token_index=200092).count("image_token_index")
        return Tower("", tensors_of(modules), token, (), sample, config.values, vision.values)

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.encoders import SIGLIP, patches_in, siglip, square_image
from mcore_bridge.architecture.towers import known, plain, tensors_of
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.families.llama import Llama


class Idefics3(VisionFamily, Llama):
    model_type = "idefics3"
    model_class = "Idefics3ForConditionalGeneration"
    prefix = "model.text_model."
    decoders = (Llama,)

    def read(self, config: Config) -> Architecture:
        config.require("model_type", "llama")
        return super().read(config)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        section = config.section("vision_config")
        vision = known(section, **SIGLIP, hidden_size=1152, patch_size=32, num_attention_heads=16)
        merged, token = config.count("scale_factor", 2) ** 2, config.count("image_token_id", 128257)
        projection = plain(arch.hidden_size, vision.count("hidden_size") * merged)
        tensors = tensors_of({"vision_model": siglip(vision), "connector.modality_projection.proj": projection})
        sample = SampleImage((1, *square_image(vision)), patches_in(vision) // merged)
        return Tower("model.", tensors, token, (), sample, config.values, vision.values)

from mcore_bridge.families.architecture import Architecture, Tower
from mcore_bridge.families.config import Config
from mcore_bridge.families.llama import Llama
from mcore_bridge.families.towers import idefics3_tower


class Idefics3(Llama):
    model_type = "idefics3"
    model_class = "Idefics3ForConditionalGeneration"
    stock = False
    section = "text_config"
    prefix = "model.text_model."

    def read(self, config: Config) -> Architecture:
        config.require("model_type", "llama")
        return super().read(config)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        return idefics3_tower(config, arch)

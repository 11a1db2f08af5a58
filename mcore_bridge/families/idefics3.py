from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Tower
from mcore_bridge.architecture.towers import idefics3_tower
from mcore_bridge.families.llama import Llama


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

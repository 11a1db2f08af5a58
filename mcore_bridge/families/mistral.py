from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, sliding_layers, with_window


class Mistral(Family):
    model_type = "mistral"
    model_class = "MistralForCausalLM"
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        return with_window(arch, config, sliding_layers(arch, config, range(arch.layers)))

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | {"sliding_window": arch.window and arch.window.size}

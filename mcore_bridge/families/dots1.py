from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, sliding_layers, with_window
from mcore_bridge.architecture.routing import with_sigmoid_experts


class Dots1(Family):
    model_type = "dots1"
    model_class = "Dots1ForCausalLM"
    defaults = {"num_key_value_heads": 32, "moe_intermediate_size": 1408, "sliding_window": 4096}

    def read(self, config: Config) -> Architecture:
        config.insist("attention_bias", False)  # Megatron's shared expert refuses the switch for biases.
        arch = replace(super().read(config), qk_norm=True)
        upper_layers = range(config.count("max_window_layers", 62, minimum=0), arch.layers)
        return with_sigmoid_experts(with_window(arch, config, sliding_layers(arch, config, upper_layers)), config)

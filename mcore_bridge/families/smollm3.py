from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, sliding_layers, with_attention_bias, with_window


class SmolLM3(Family):
    model_type = "smollm3"
    model_class = "SmolLM3ForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def read(self, config: Config) -> Architecture:
        arch = replace(with_attention_bias(super().read(config), config), mlp_bias=config.flag("mlp_bias"))
        interval = config.count("no_rope_layer_interval", 4)
        # Despite its name, the list marks the layers that do have rope.
        rotated = config.items("no_rope_layers") or [(layer + 1) % interval for layer in range(arch.layers)]
        if len(rotated) < arch.layers:
            config.refuse("no_rope_layers", "It must have an entry for each layer.")
        skipped = [layer for layer in range(arch.layers) if not rotated[layer]]
        arch = replace(arch, rope=replace(arch.rope, skipped_layers=tuple(skipped)))
        return with_window(
            arch, config, sliding_layers(arch, config, skipped if config.flag("use_sliding_window") else [])
        )

from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, layer_types, sliding_layers, with_window


class Qwen2(Family):
    model_type = "qwen2"
    model_class = "Qwen2ForCausalLM"
    defaults = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}

    def read(self, config: Config) -> Architecture:
        arch = replace(super().read(config), qkv_bias=True)
        if not config.flag("use_sliding_window"):
            return arch
        upper_layers = range(config.count("max_window_layers", 28, minimum=0), arch.layers)
        return with_window(arch, config, sliding_layers(arch, config, upper_layers))

    def write(self, arch: Architecture) -> dict[str, Any]:
        sliding = arch.window.layers if arch.window else ()
        return super().write(arch) | {
            "use_sliding_window": bool(sliding),
            "sliding_window": arch.window and arch.window.size,
            "max_window_layers": min(sliding, default=arch.layers),
            "layer_types": layer_types(arch),
        }

from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import with_attention_bias
from mcore_bridge.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_type = "qwen3"
    model_class = "Qwen3ForCausalLM"
    defaults = {**Qwen2.defaults, "head_dim": 128}

    def read(self, config: Config) -> Architecture:
        return replace(with_attention_bias(super().read(config), config), qk_norm=True)

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | {"attention_bias": arch.qkv_bias}

from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_attention_bias


class Llama(Family):
    model_type = "llama"
    model_class = "LlamaForCausalLM"

    def read(self, config: Config) -> Architecture:
        arch = with_attention_bias(super().read(config), config)
        return replace(arch, mlp_bias=config.flag("mlp_bias"))

    def write(self, arch: Architecture) -> dict[str, Any]:
        return super().write(arch) | {"attention_bias": arch.qkv_bias, "mlp_bias": arch.mlp_bias}

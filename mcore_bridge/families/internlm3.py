from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.families.llama import Llama


class InternLM3(Llama):
    model_type = "internlm3"
    model_class = "InternLM3ForCausalLM"
    defaults = {"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
    synonyms = {"qkv_bias": "attention_bias", "bias": "mlp_bias"}

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        return replace(arch, attention_output_bias=arch.mlp_bias)

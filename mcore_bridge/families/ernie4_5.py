from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family


class Ernie45(Family):
    model_type = "ernie4_5"
    model_class = "Ernie4_5ForCausalLM"
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    }

    def read(self, config: Config) -> Architecture:
        arch, biased = super().read(config), config.flag("use_bias")
        rope = replace(arch.rope, interleaved=True)
        return replace(arch, rope=rope, qkv_bias=biased, attention_output_bias=biased, mlp_bias=biased)

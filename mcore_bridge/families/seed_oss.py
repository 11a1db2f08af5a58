from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family


class SeedOss(Family):
    model_type = "seed_oss"
    model_class = "SeedOssForCausalLM"
    defaults = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 524288, "attention_dropout": 0.1}

    def read(self, config: Config) -> Architecture:
        return replace(
            super().read(config),
            qkv_bias=config.flag("attention_bias", True),
            attention_output_bias=config.flag("attention_out_bias"),
            mlp_bias=config.flag("mlp_bias"),
        )

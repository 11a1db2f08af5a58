from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Multipliers, Norms
from mcore_bridge.architecture.family import Family, with_attention_bias


class Gemma(Family):
    model_type = "gemma"
    model_class = "GemmaForCausalLM"
    defaults = {
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    stock = False

    def read(self, config: Config) -> Architecture:
        config.require("hidden_act", "gelu_pytorch_tanh", "gelu")  # The releases have the second, and mean the first.
        config.require("use_bidirectional_attention", False)
        arch = with_attention_bias(super().read(config.without("hidden_act")), config)
        return replace(
            arch,
            activation=Activation("gelu_tanh"),
            norms=Norms(zero_centered=True),
            multipliers=Multipliers(arch.hidden_size**0.5),
        )

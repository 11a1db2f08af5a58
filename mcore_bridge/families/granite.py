from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Multipliers
from mcore_bridge.families.llama import Llama


class Granite(Llama):
    """Llama with four multipliers. Folding them into the weights would round, so they stay settings."""

    model_type = "granite"
    model_class = "GraniteForCausalLM"
    stock = False

    def read(self, config: Config) -> Architecture:
        multipliers = Multipliers(
            embedding=config.number("embedding_multiplier", 1.0),
            residual=config.number("residual_multiplier", 1.0),
            logits_divisor=config.number("logits_scaling", 1.0),
        )
        scale = config.number("attention_multiplier", 1.0)
        return replace(super().read(config), multipliers=multipliers, softmax_scale=scale)

from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Norms
from mcore_bridge.families.llama import Llama
from mcore_bridge.mapping.rules import Rule


class Nemotron(Llama):
    model_type = "nemotron"
    model_class = "NemotronForCausalLM"
    defaults = {"max_position_embeddings": 4096, "partial_rotary_factor": 0.5}
    partial_rope = True

    def read(self, config: Config) -> Architecture:
        config.require("hidden_act", "relu2")
        return replace(
            super().read(config.without("hidden_act")),
            norm_eps=config.number("norm_eps", 1e-5),
            norms=Norms(layer_norm=True, zero_centered=True),
            activation=Activation("relu2", gated=False),
        )

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, linears=blocks.projections(layer, "mlp", ("up_proj", "down_proj")))

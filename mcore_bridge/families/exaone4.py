from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Norms
from mcore_bridge.architecture.family import Family, sliding_layers, with_window
from mcore_bridge.mapping.rules import Rule


class Exaone4(Family):
    model_type = "exaone4"
    model_class = "Exaone4ForCausalLM"
    defaults = {"num_key_value_heads": 32, "rms_norm_eps": 1e-5, "sliding_window": 4096}
    stock = False

    def read(self, config: Config) -> Architecture:
        return replace(with_exaone_attention(super().read(config), config), norms=Norms(before=False, after=True))

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.mlp(layer)
        yield from blocks.norms_after(layer, "post_attention_layernorm", "post_feedforward_layernorm")


def with_exaone_attention(arch: Architecture, config: Config) -> Architecture:
    """In a model with a window, the layers without one have no rope."""
    arch = replace(arch, qk_norm=True)
    if config.get("sliding_window") is None:
        return arch
    period = 1 if config.items("layer_types") else config.count("sliding_window_pattern", 4)
    sliding = sliding_layers(arch, config, [layer for layer in range(arch.layers) if (layer + 1) % period])
    rope = replace(arch.rope, skipped_layers=tuple(layer for layer in range(arch.layers) if layer not in sliding))
    return with_window(replace(arch, rope=rope), config, sliding)

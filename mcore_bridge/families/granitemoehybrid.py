from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SharedExpert
from mcore_bridge.architecture.family import with_moe
from mcore_bridge.architecture.mamba import OLDER_KINDS, Mamba, read_kinds, read_prefixed_sizes
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.families.granite import Granite
from mcore_bridge.families.granitemoe import GraniteMoe
from mcore_bridge.mapping.rules import Rule


class GraniteMoeHybrid(GraniteMoe):
    """Mamba mixers in the place of most attention, and a shared expert. Without experts, that one is the MLP."""

    model_type = "granitemoehybrid"
    model_class = "GraniteMoeHybridForCausalLM"
    defaults = {**GraniteMoe.defaults, "shared_intermediate_size": 1024, "mamba_expand": 2}
    expert_module = ("(?<!shared_mlp)" + GraniteMoe.expert_module[0], ".experts")

    def read(self, config: Config) -> Architecture:
        shared = config.count("shared_intermediate_size")
        if config.count("num_local_experts", minimum=0):
            config.require("attention_bias", False)  # Megatron's shared expert allows no bias in the model.
            arch = with_moe(super().read(config), shared=SharedExpert(shared))
        else:
            arch = replace(Granite.read(self, config), ffn_size=shared, mlp_bias=False)
        key = "layers_block_type" if config.get("layers_block_type") else "layer_types"
        kinds = read_kinds(config, key, *OLDER_KINDS.values()) or ["linear_attention"] * arch.layers
        if len(kinds) != arch.layers:
            config.refuse(key, f"It must have {arch.layers} entries.")
        layers = tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")
        sizes = read_prefixed_sizes(config, config.count("mamba_expand") * arch.hidden_size)
        return arch.with_blocks(Mamba(layers, **sizes))

    def read_rope(self, config: Config) -> Rope:
        if config.get("position_embedding_type") == "rope":
            return super().read_rope(config)
        return Rope(10000.0, skipped_layers=tuple(range(config.count("num_hidden_layers"))))

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        older, kinds = {new: old for old, new in OLDER_KINDS.items()}, settings.get("layer_types")
        return {"layer_types": [older.get(kind, kind) for kind in kinds]} if kinds else {}

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, linears=_shared_mlp(layer, layer.arch.ffn_size or 0))

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        assert layer.arch.moe and layer.arch.moe.shared
        yield from super().experts(layer)
        yield from blocks.shared_expert(layer, "shared_mlp", _shared_mlp(layer, layer.arch.moe.shared.ffn_size))


def _shared_mlp(layer: blocks.Scope, size: int) -> list[blocks.Linear]:
    gate_up = layer.linear("shared_mlp.input_linear", 2 * size, layer.arch.hidden_size)
    return [*gate_up.chunks(2), layer.linear("shared_mlp.output_linear", layer.arch.hidden_size, size)]

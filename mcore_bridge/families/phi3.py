from collections.abc import Iterator, Mapping
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_window
from mcore_bridge.architecture.rope import Rope, defer_scaling, read_rope, rope_table, type_key
from mcore_bridge.architecture.scores import read_long_rope
from mcore_bridge.mapping.rules import Rule

_LONGROPE = ("longrope", "su", "yarn")  # all one scaling in this family
_ORIGINAL = "original_max_position_embeddings"


class Phi3(Family):
    model_type = "phi3"
    model_class = "Phi3ForCausalLM"
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    partial_rope = True

    def read(self, config: Config) -> Architecture:
        arch, table = super().read(config), rope_table(config)
        if table.get(type_key(table)) in _LONGROPE:
            arch = arch.with_blocks(read_long_rope(arch, config.with_defaults({_ORIGINAL: 4096}), table))
        return with_window(arch, config, range(arch.layers))

    def read_rope(self, config: Config) -> Rope:
        table = rope_table(config)
        if (kind := table.get(type_key(table), "default")) not in ("default", *_LONGROPE):
            defer_scaling(table, config, kind, "Supported: 'default' or 'longrope'.")
        return read_rope(config, table.without("rope_type", "type"), partial=True)

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings as transformers 4 spells them.

        transformers 4 takes a longrope table with these three keys alone.
        """
        table = settings.get("rope_parameters") or {}
        factors = {key: table[key] for key in ("short_factor", "long_factor") if key in table}
        if settings.get("rope_scaling") or not factors or table.keys() & {"factor", "attention_factor"}:
            return {}
        length = settings.get(_ORIGINAL) or table.get(_ORIGINAL)
        return {"rope_scaling": {"type": "longrope", **factors}, _ORIGINAL: length} if length else {}

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.attention(layer, qkv=blocks.fused_qkv(layer, "self_attn.qkv_proj"))

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, linears=blocks.fused_gate_up(layer))

from collections.abc import Iterator, Mapping
from typing import Any

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_window
from mcore_bridge.architecture.rope import Rope, defer_scaling, read_rope, rope_table, type_key
from mcore_bridge.mapping.rules import Rule

_LONGROPE = ("longrope", "su", "yarn")  # all one scaling in this family


class Phi3(Family):
    model_type = "phi3"
    model_class = "Phi3ForCausalLM"
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    partial_rope = True

    def read(self, config: Config) -> Architecture:
        arch = super().read(config)
        return with_window(arch, config, range(arch.layers))

    def read_rope(self, config: Config) -> Rope:
        table = rope_table(config)
        if (kind := table.get(type_key(table), "default")) != "default":
            defer_scaling(table, config, "longrope" if kind in _LONGROPE else kind, "Supported: 'default'.")
        return read_rope(config, table.without("rope_type", "type"), partial=True)

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings as transformers 4 spells them.

        transformers 4 takes a longrope table with these three keys alone.
        """
        table, original = settings.get("rope_parameters") or {}, "original_max_position_embeddings"
        factors = {key: table[key] for key in ("short_factor", "long_factor") if key in table}
        if settings.get("rope_scaling") or not factors or table.keys() & {"factor", "attention_factor"}:
            return {}
        length = settings.get(original) or table.get(original)
        return {"rope_scaling": {"type": "longrope", **factors}, original: length} if length else {}

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.attention(layer, qkv=blocks.fused_qkv(layer, "self_attn.qkv_proj"))

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, linears=blocks.fused_gate_up(layer))

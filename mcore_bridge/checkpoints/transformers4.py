"""transformers 5 saves some settings under names that transformers 4 ignores, and so computes something else."""

from collections.abc import Mapping
from typing import Any

from mcore_bridge.registry import Model


def with_older_spellings(config: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """The config with those settings under both names. One that has the older names comes back equal."""
    section, model_type = model.family.section, model.family.model_type
    if section and config.get(section):
        return {**config, section: config[section] | _older_settings(config[section], model_type)}
    return {**config, **_older_settings(config, model_type)}


def _older_settings(settings: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    older: dict[str, Any] = {}
    table = settings.get("rope_parameters") or {}
    if table and not settings.get("rope_scaling"):  # Otherwise transformers 5 follows the older names too.
        scaling = dict(table.get("full_attention") or table)
        for kind in ("full_attention", "sliding_attention"):
            scaling.pop(kind, None)
        older |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        # None is stated, since gpt_oss's default is a scaling.
        older["rope_scaling"] = scaling if scaling.keys() - {"rope_type", "type"} else None
    if model_type == "gemma3_text" and "rope_theta" in (table.get("sliding_attention") or ()):
        older["rope_local_base_freq"] = table["sliding_attention"]["rope_theta"]
    if model_type in ("qwen3_moe", "qwen3_vl_moe") and settings.get("num_local_experts"):
        older["num_experts"] = settings.get("num_experts") or settings["num_local_experts"]
    return older

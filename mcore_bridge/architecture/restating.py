"""Rewrites a config so that it describes a model whose settings were changed for a training run."""

from collections.abc import Mapping
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family

_ROPE_TABLES = ("rope_parameters", "rope_scaling")
_NOT_OF_THE_SCALING = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_text_settings(family: Family, config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The config with these settings of its language model, wherever it keeps those."""
    section = family.section if config.get(family.section or "") else None
    if section is None:
        return {**config, **changes}
    repeated = {key: value for key, value in changes.items() if key in config}
    return {**config, **repeated, section: {**config[section], **changes}}


def restate(family: Family, config: Mapping[str, Any], stated: Architecture, wanted: Architecture) -> dict[str, Any]:
    """The config, changed to state another architecture.

    Only the keys that differ are written. Reading the result back tells whether that was enough.
    """
    before, after = (_common_keys(arch) | family.write(arch) for arch in (stated, wanted))
    changes: dict[str, Any] = {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}
    if "rope_parameters" in changes:
        text = config.get(family.section or "") or config
        own = {key: value for name in _ROPE_TABLES for key, value in (text.get(name) or {}).items()}
        kept = {key: own[key] for key in _NOT_OF_THE_SCALING if key in own}
        scaling = after["rope_scaling"] or ({"rope_type": "default"} if kept else {})
        changes |= {"rope_theta": after["rope_theta"], "rope_scaling": (scaling | kept) or None}
        changes["rope_parameters"] |= kept
    return with_text_settings(family, config, changes)


def _common_keys(arch: Architecture) -> dict[str, Any]:
    """The config keys that most families spell alike, also those that cannot write a whole config."""
    keys: dict[str, Any] = {"sliding_window": arch.window and arch.window.size, "swiglu_limit": arch.activation.limit}
    if moe := arch.moe:
        keys |= {"num_experts_per_tok": moe.top_k, "norm_topk_prob": moe.normalize_top_k}
        keys["routed_scaling_factor"] = moe.routing.scale
    return keys

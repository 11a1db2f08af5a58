"""transformers 5 saves some settings under names that transformers 4 ignores, and so computes something else."""

from collections.abc import Mapping, Sequence
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.formats.huggingface.older_tokenizer import restate
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.registry import Model


def with_older_spellings(config: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """The config with those settings under both names. One that has the older names comes back equal."""
    section = model.family.section or ""
    settings = config.get(section) or config
    rope = _older_rope(settings) if model.family.older_rope else {}
    restated = {**settings, **rope, **model.family.older_settings(settings)}
    return {**config, section: restated} if config.get(section) else restated


def with_older_tokenizer(files: Sequence[OutputFile], account: Account) -> list[OutputFile]:
    """An output's files, with a tokenizer that both versions load."""
    config, obstacle = restate({file.name: file for file in files})
    if obstacle:
        account.warnings.append(
            f"transformers 5 saved the tokenizer, and transformers 4 cannot use it, since {obstacle}. For "
            "transformers 4, put the base model's tokenizer files in its place."
        )
    elif config:
        account.notes.append(
            f"Restated {config.name}, which transformers 5 saved, so that transformers 4 loads it too."
        )
    return [config if config and file.name == config.name else file for file in files]


def _older_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    older: dict[str, Any] = {}
    table = settings.get("rope_parameters") or {}
    if table and not settings.get("rope_scaling"):  # Otherwise transformers 5 follows the older names too.
        scaling = dict(table.get("full_attention") or table)
        for kind in ("full_attention", "sliding_attention"):
            scaling.pop(kind, None)
        older |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        # None is stated, since gpt_oss's default is a scaling.
        older["rope_scaling"] = scaling if scaling.keys() - {"rope_type", "type"} else None
    return older

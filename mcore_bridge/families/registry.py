"""The known families, and the model that a config describes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.families.architecture import Architecture
from mcore_bridge.families.config import Config
from mcore_bridge.families.family import Family
from mcore_bridge.families.granite import Granite
from mcore_bridge.families.granitemoe import GraniteMoe
from mcore_bridge.families.llama import Llama
from mcore_bridge.families.mistral import Mistral
from mcore_bridge.families.mixtral import Mixtral
from mcore_bridge.families.qwen2 import Qwen2
from mcore_bridge.families.qwen3 import Qwen3
from mcore_bridge.families.qwen3_moe import Qwen3Moe
from mcore_bridge.mapping.rules import Rule

# Plainest first: a rebuilt config takes the first family that fits.
FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (Llama(), Mistral(), Qwen2(), Qwen3(), Mixtral(), Qwen3Moe(), Granite(), GraniteMoe())
}


@dataclass(frozen=True)
class Model:
    family: Family
    arch: Architecture

    @classmethod
    def from_config(cls, config: Config) -> "Model":
        model_type = config.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise BridgeError(
                f"{config.origin}: model_type {model_type!r} is not supported. "
                f"The known ones are {', '.join(sorted(FAMILIES))}."
            )
        family = FAMILIES[model_type]
        return cls(family, family.architecture(config))

    @cached_property
    def rules(self) -> list[Rule]:
        return list(self.family.rules(self.arch))


def plainest_config(arch: Architecture, origin: str) -> dict[str, Any]:
    """The `config.json` of the plainest family that computes exactly this architecture."""
    misses = {}
    for family in FAMILIES.values():
        if family.stock:
            config = family.write(arch)
            try:
                misses[family.model_type] = arch.differences(family.architecture(Config(config, origin)))
            except BridgeError:
                continue
            if not misses[family.model_type]:
                return config
    nearest = min(misses, key=lambda model_type: len(misses[model_type]))
    settings = ", ".join(f"{name} = {ours}" for name, (ours, _) in misses[nearest].items())
    raise BridgeError(
        f"{origin} describe a model that no supported family computes: the nearest, {nearest}, cannot have "
        f"{settings}. If a Hugging Face model was its start, name that with --model."
    )

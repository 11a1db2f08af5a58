"""What an `adapter_config.json` says. Importing peft would cost more than a merge does."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.checkpoints.peft_state import PEFT_PREFIX
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mcore_bridge.lora.patterns import Patterns, endings

CONFIG, WEIGHTS = ADAPTER_CONFIG, ADAPTER_WEIGHTS
PREFIX = PEFT_PREFIX

# Settings that are followed, or that do not change what a saved adapter computes. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights", "inference_mode"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "trainable_token_indices"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's additions
}
# The other initialisations, such as PiSSA's, change the base weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        # A LoraConfig in memory has sets, an enum, and objects for its sub-configs.
        values = {key: list(value) if isinstance(value, set) else value for key, value in values.items()}
        self.settings = settings = Config(values, origin)
        settings.require("peft_type", "LORA")
        settings.require("init_lora_weights", *_PLAIN_INITIALISATIONS)
        for key, value in values.items():
            if value and key not in _UNDERSTOOD:
                settings.refuse(key, "Merge this adapter with peft.")
        # An adapter may list every module in each of these, so none is searched or compiled twice.
        self._compiled, self._listed, self._patterns = cache(self._compile), cache(self._list), cache(self._index)

    def rank(self, name: str) -> int:
        return self._patterned("rank_pattern", name).count("r", 8)

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        alpha = self._patterned("alpha_pattern", name).number("lora_alpha", 8)
        return alpha / (math.sqrt(rank) if self.settings.flag("use_rslora") else rank)

    def _patterned(self, table: str, name: str) -> Config:
        """The settings, with the value of the first pattern that ends `name`."""
        if (pattern := self._patterns(table).first(name)) is None:
            return self.settings
        value = self.settings.section(table).values[pattern]
        return Config({"r": value, "lora_alpha": value}, f"{self.settings.origin} ({table})")

    def _index(self, table: str) -> Patterns:
        return Patterns(self.settings.section(table).values, self._compiled)

    def targets_module(self, name: str, is_plain_linear: bool) -> bool:
        """Whether the config targets a module. `is_plain_linear`: "all-linear" means this module too."""
        if self._names("exclude_modules", name) or self.saves(name):
            return False
        targets = self.settings.get("target_modules", ())
        if isinstance(targets, str):
            return is_plain_linear if targets.lower() == "all-linear" else self._names("target_modules", name)
        listed = name in self._listed("target_modules")
        return listed or (self._names("target_modules", name) and self._in_chosen_layers(name))

    def targets_parameter(self, name: str) -> bool:
        return self._names("target_parameters", name)

    def token_indices(self, module: str, vocabulary: int) -> list[int]:
        """The rows of an embedding or a head that were trained alone. A table has them by the module's ending."""
        key = "trainable_token_indices"
        found = self.settings.get(key)
        if isinstance(found, dict):
            found = next((indices for name, indices in found.items() if module.endswith(name)), None)
        if not (isinstance(found, list) and all(type(at) is int and 0 <= at < vocabulary for at in found)):
            raise BridgeError(
                f"{self.settings.origin}: {key} must list the rows of {module} that were trained, each below "
                f"{vocabulary:,}. Restore the run's own config."
            )
        return found

    def saves(self, module: str) -> bool:
        """Whether `modules_to_save` covers a tensor.

        peft wraps each module whose name ends with an entry, even inside a word, with all that is in it.
        """
        saved = self._listed("modules_to_save")
        ends = [at for at, character in enumerate(f"{module}.") if character == "."] if saved else []
        return any(module[start:end] in saved for end in ends for start in range(end + 1))

    def _names(self, key: str, name: str) -> bool:
        if isinstance(pattern := self.settings.get(key), str):
            return self._compiled(pattern).fullmatch(name) is not None
        return bool(pattern) and not self._listed(key).isdisjoint(endings(name))

    def _list(self, key: str) -> frozenset[str]:
        return frozenset(map(str, self.settings.items(key)))

    def _in_chosen_layers(self, name: str) -> bool:
        chosen = self.settings.get("layers_to_transform", [])
        layer = re.search(r"\.(\d+)\.", name)
        return chosen == [] or (
            layer is not None and int(layer[1]) in ([chosen] if isinstance(chosen, int) else chosen)
        )

    def _compile(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise BridgeError(f"{self.settings.origin}: {pattern!r} is not a regular expression ({error}).") from None

    def swaps_expert_factors(self, transposed: bool, marked: bool) -> bool:
        """Whether A spans the outputs and B the inputs.

        `transposed`: the stack is [experts, in, out]. `marked`: its module tells peft that it is. Before 0.19, peft
        took every stack for a transposed one, and 0.19.0 read the mark the wrong way round.
        """
        version = [int(part) for part in re.findall(r"\d+", str(self.settings.get("peft_version", "0.17")))[:3]]
        return transposed != (version < [0, 19] or marked == (version >= [0, 19, 1]))

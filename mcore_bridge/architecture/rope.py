"""Rotary position embeddings, and their two spellings in a `config.json`."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from mcore_bridge.architecture.config import Config


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """The defaults are the values that Megatron has built in."""

    factor: float
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    @property
    def attention_factor(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1.0))
        return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)


@dataclass(frozen=True)
class ProportionalScaling:
    """The frequencies are those of the whole head, divided by `factor`, and only the highest `share` of them turn."""

    factor: float
    share: float


Scaling = LinearScaling | Llama3Scaling | YarnScaling | ProportionalScaling
_IN_MEGATRON: dict[type, str] = {LinearScaling: "linear", Llama3Scaling: "llama3", YarnScaling: "yarn"}
TYPE_NAMES = _IN_MEGATRON | {ProportionalScaling: "proportional"}


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Scaling | None = None
    fraction: float = 1.0  # of each head's channels
    interleaved: bool = False  # rotates neighbouring channels, rather than the two halves
    skipped_layers: tuple[int, ...] = ()


def rope_table(config: Config) -> Config:
    """Where a config has both spellings, the precedence is that of transformers 5."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(config: Config, table: Config | None = None, *, partial: bool = False, name: str = "rope") -> Rope:
    """The rotary embedding that a config states.

    `partial`: the family's attention honours `partial_rotary_factor`. `name` tells a model's ropes apart.
    """
    table = table or rope_table(config)
    for place in () if partial else (config, table):
        place.require("partial_rotary_factor", 1.0)
    for key, value in table.values.items():
        if isinstance(value, dict) or key == "mrope_section":
            table.defer(key, settings={f"{name}.{key}": value})
    theta = table.number("rope_theta", config.number("rope_theta"))
    fraction = table.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    if not 0 < fraction <= 1:
        (table if table.get("partial_rotary_factor") is not None else config).refuse("partial_rotary_factor")
    return Rope(theta, read_scaling(table, config, name), fraction)


def read_text_rope(config: Config, *, partial: bool = False) -> Rope:
    """The text part of a multimodal rope. Text has one position on all three axes, which makes it the plain rope."""
    table = rope_table(config).without("mrope_section")
    return read_rope(config, table.without(*(k for k, v in table.values.items() if v == "mrope")), partial=partial)


def read_rope_of(kind: str, config: Config, theta: float, *, partial: bool = False) -> Rope:
    """The rope of one kind of layer.

    For a family with a table for each kind of layer. The older `rope_scaling` is full attention's alone.
    """
    older = config.section("rope_scaling").values if kind == "full_attention" else {}
    table = config.section("rope_parameters").section(kind)
    table = table.holding({"rope_theta": theta, **table.values, **older})
    return read_rope(config, table, partial=partial, name=f"rope.{kind}")


def type_key(table: Config) -> str:
    return "rope_type" if table.get("rope_type") else "type"


def defer_scaling(table: Config, config: Config, kind: Any, detail: str, name: str = "rope") -> None:
    """Enter a scaling that Megatron lacks with all that it may depend on, in one spelling."""
    original = "original_max_position_embeddings"
    settings = {**table.without("type", "rope_theta", "partial_rotary_factor").values, "rope_type": kind}
    settings["max_position_embeddings"] = longest = config.get("max_position_embeddings")
    settings[original] = config.get(original, table.get(original, longest))
    table.defer(type_key(table), detail, {f"{name}.{key}": value for key, value in settings.items()})


def read_scaling(table: Config, config: Config, name: str = "rope") -> Scaling | None:
    kind = table.get(type_key(table), "default")
    if kind == "default":
        return None
    if kind not in _IN_MEGATRON.values():
        supported = " or ".join(map(repr, ("default", *_IN_MEGATRON.values())))
        defer_scaling(table, config, kind, f"Supported: {supported}.", name)
        return None
    if kind == "linear":
        return LinearScaling(table.number("factor"))
    longest = config.count("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = config.count(key, table.count(key, longest))
    if kind == "llama3":
        low, high = table.number("low_freq_factor"), table.number("high_freq_factor")
        return Llama3Scaling(table.number("factor"), original, low, high)
    factor = table.number("factor", longest / original)
    beta_fast, beta_slow = table.number("beta_fast", 0) or 32.0, table.number("beta_slow", 0) or 1.0
    mscales = _yarn_mscales(table, factor)
    return YarnScaling(factor, original, beta_fast, beta_slow, table.flag("truncate", True), *mscales)


def _yarn_mscales(table: Config, factor: float) -> tuple[float, float]:
    """The two mscales that give YaRN's attention factor.

    Megatron takes no attention factor, only the two numbers that it is computed from.
    """
    if table.get("attention_factor") is None:
        mscales = table.number("mscale", 0), table.number("mscale_all_dim", 0)
        return mscales if all(mscales) else (1.0, 0.0)
    wanted = table.number("attention_factor")
    if factor <= 1:
        table.require("attention_factor", 1.0)
        return 1.0, 0.0
    return round((wanted - 1) / (0.1 * math.log(factor)), 12), 0.0


def write_rope(rope: Rope, *, partial: bool = False) -> dict[str, Any]:
    """The config keys for a rope, in both spellings, since transformers 4 silently ignores `rope_parameters`."""
    scaling = None
    if rope.scaling is not None:
        scaling = {"rope_type": TYPE_NAMES[type(rope.scaling)], **asdict(rope.scaling)}
        if isinstance(rope.scaling, YarnScaling) and not (scaling["mscale"] and scaling["mscale_all_dim"]):
            # transformers reads these two only when both are set.
            mscales = scaling.pop("mscale"), scaling.pop("mscale_all_dim")
            if mscales != (1, 0):
                scaling["attention_factor"] = rope.scaling.attention_factor
    shared = {"rope_theta": rope.theta} | ({"partial_rotary_factor": rope.fraction} if partial else {})
    parameters = {**(scaling or {"rope_type": "default"}), **shared}
    return {**shared, "rope_scaling": scaling, "rope_parameters": parameters}

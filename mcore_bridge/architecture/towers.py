"""What a tower is described with. Each stays transformers' own module, whole on every rank, under ms-swift's keys.

A family gives the tree of its tower's modules, with the sizes that the config states. The tensors, their rules, the
modules that a live model takes from transformers and the settings that `verify` compares all follow from that.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import MOST_CHANNELS, Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.rope import rope_table
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule

LANGUAGE_MODEL = "language_model."

# By name, a tensor's shape, a module within, or None for one that the config turns off. `{q,k}_proj` is two names.
Modules = Mapping[str, "Shape | Modules | None"]

# transformers takes each of these keys under a second name, which wins.
_SECOND_NAMES = {
    "num_heads": "num_attention_heads",
    "depth": "num_hidden_layers",
    "image_token_index": "image_token_id",
}
_SAME_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def with_tower(rules: Iterable[Rule], arch: Architecture) -> Iterator[Rule]:
    """The language model's `rules`, with those for the tower."""
    assert arch.tower is not None
    yield from (replace(rule, key_prefix=LANGUAGE_MODEL + rule.key_prefix) for rule in rules)
    scope = Scope(arch, arch.tower.prefix, key_prefix=VISUAL)
    for name, shape in arch.tower.tensors:
        yield Rule(name, shape, (Link(Window.of("", shape), scope.tensor(name, *shape)),), key_prefix=VISUAL)


def tensors_of(modules: Modules, prefix: str = "") -> tuple[tuple[str, Shape], ...]:
    found: list[tuple[str, Shape]] = []
    for pattern, part in modules.items():
        for name in _spelled_out(prefix + pattern):
            found += [(name, part)] if isinstance(part, tuple) else tensors_of(part or {}, f"{name}.")
    return tuple(found)


def _spelled_out(pattern: str) -> list[str]:
    if (choice := re.search(r"\{(.*?)\}", pattern)) is None:
        return [pattern]
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    return [name for word in choice[1].split(",") for name in _spelled_out(before + word + after)]


def plain(*shape: int) -> Modules:
    """A module with only a weight: a linear layer, a table or an RMSNorm."""
    return {"weight": shape}


def biased(*shape: int, when: bool = True) -> Modules:
    """A linear layer, a convolution or a LayerNorm."""
    return {"weight": shape, "bias": shape[:1] if when else None}


def stack(count: int, layer: Modules) -> Modules:
    return dict.fromkeys(map(str, range(count)), layer)


def mlp(hidden: int, size: int, first: str = "fc1", second: str = "fc2") -> Modules:
    return {first: biased(size, hidden), second: biased(hidden, size)}


def gated_mlp(hidden: int, size: int, bias: bool = False) -> Modules:
    return {"{gate,up}_proj": biased(size, hidden, when=bias), "down_proj": biased(hidden, size, when=bias)}


def known(config: Config, **defaults: Any) -> Config:
    """Just these keys of a config, with transformers' defaults for them, in one spelling that can be compared."""
    values = {key: config.get(_SECOND_NAMES.get(key, key), config.get(key, value)) for key, value in defaults.items()}
    if "rope_theta" in values:
        values["rope_theta"] = rope_table(config).number("rope_theta", values["rope_theta"])
    values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
    values |= {key: _SAME_ACTIVATIONS.get(value, value) for key, value in values.items() if isinstance(value, str)}
    return config.holding(values)


def two_counts(config: Config, key: str) -> tuple[int, int]:
    """A setting that is one count, or two, as for height and width."""
    given = config.get(key)
    pair = given if isinstance(given, list | tuple) else (given, given)
    if len(pair) != 2:
        config.refuse(key, "It must give one count or two.")
    first, second = (config.holding({key: count}).count(key) for count in pair)
    return first, second


def rope_sections(text: Config, default: list[int]) -> list[int]:
    table = rope_table(text)
    sections = table.items("mrope_section") or default
    if len(sections) != 3 or not all(type(size) is int and 0 <= size <= MOST_CHANNELS for size in sections):
        table.refuse("mrope_section", "It must give three counts: time, height and width.")
    return sections


def axes_in_sections(text: Config, arch: Architecture, default: list[int]) -> tuple[int, ...]:
    """For a rope whose first frequencies count time, the next ones height and the last ones width."""
    axes = tuple(axis for axis, count in enumerate(rope_sections(text, default)) for _ in range(count))
    if 2 * len(axes) != int(arch.head_dim * arch.rope.fraction):
        rope_table(text).refuse("mrope_section", "It must add up to half of the channels that the rope turns.")
    return axes

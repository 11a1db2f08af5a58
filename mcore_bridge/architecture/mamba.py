"""The Mamba-2 mixer: its blocks, and its settings in a config."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import Block, Place
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.rules import Rule

# transformers' older names for the kinds of layer, which the published configs have.
OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
# Megatron's mixer has these built in.
_STOCK_KERNEL_SIZE, _STOCK_EPSILON = 4, 1e-5
# transformers 5 writes infinity as a table, since JSON has none.
_NO_LIMITS = [kind((0, end)) for kind in (list, tuple) for end in (math.inf, {"__float__": "Infinity"})]


@dataclass(frozen=True)
class Mamba(Block):
    """A mixer in the place of attention."""

    heads: int
    head_dim: int
    state_size: int
    groups: int  # of heads that share their B and C, and their norm
    kernel_size: int
    chunk_size: int = field(default=128, compare=False)  # how many tokens the scan takes at once
    name: str = field(default="mamba", compare=False)
    norm: str = field(default="input_layernorm", compare=False)

    title = "Mamba mixer"
    replaces: ClassVar[Place | None] = "attention"
    module = "mamba"
    letter: ClassVar[str | None] = "M"
    recurrent = True

    @property
    def parts(self) -> dict[str, int]:
        """The rows of the input projection: the gate, what the convolution takes, and the time steps."""
        channels, states = self.heads * self.head_dim, self.groups * self.state_size
        return {"z": channels, "x": channels, "B": states, "C": states, "dt": self.heads}

    def rules(self, layer: Scope) -> Iterator[Rule]:
        yield from layer.norm("mixer.in_proj.layer_norm_", self.norm)
        yield from self._mixer(layer, "mixer", normed=True)

    def _mixer(self, layer: Scope, key: str, normed: bool) -> Iterator[Rule]:
        parts, hidden, name = self.parts, layer.arch.hidden_size, self.name
        convolved = {part: parts[part] for part in "xBC"}
        for tensor, sizes, rest in (
            ("in_proj.weight", parts, (hidden,)),
            ("conv1d.weight", convolved, (1, self.kernel_size)),
            ("conv1d.bias", convolved, ()),
        ):
            whole = layer.tensor(f"{name}.{tensor}", sum(sizes.values()), *rest)
            yield from (layer.rule(f"{key}.{tensor}.{part}", rows, tp_axis=0) for part, rows in _split(whole, sizes))
        vectors = dict.fromkeys(("A_log", "D", "dt_bias"), self.heads) | ({"norm.weight": parts["x"]} if normed else {})
        for tensor, size in vectors.items():
            yield layer.rule(f"{key}.{tensor}", layer.tensor(f"{name}.{tensor}", size), tp_axis=0)
        yield layer.rule(
            f"{key}.out_proj.weight", layer.linear(f"{name}.out_proj", hidden, parts["x"]).weight, tp_axis=1
        )

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        return {
            "mamba_num_heads": self.heads,
            "mamba_head_dim": self.head_dim,
            "mamba_state_dim": self.state_size,
            "mamba_num_groups": self.groups,
        }

    def split_sizes(self, arch: Architecture) -> dict[str, int]:
        return {"groups of the Mamba mixer": self.groups}

    def gaps(self, arch: Architecture) -> Iterator[str]:
        if not arch.hybrid:
            yield "a Mamba mixer and an MLP in one layer"
        if self.kernel_size != _STOCK_KERNEL_SIZE:
            yield f"a setting for the width of the Mamba mixer's convolution ({self.kernel_size})"
        yield from _gaps_of_the_norm(arch)


@dataclass(frozen=True, kw_only=True)
class MambaBesideAttention(Mamba):
    """A mixer that reads the same normed input as attention, in a layer that multiplies most of its values."""

    mixer_multipliers: tuple[float, ...]  # of its input and its output
    part_multipliers: tuple[float, ...]  # of each of `parts`
    attention_multipliers: tuple[float, ...]  # of its input, its keys and its output
    mlp_multipliers: tuple[float, ...]  # of its gate and its output
    normed: bool = False  # whether the mixer has a norm after its gate

    title = "Mamba mixer beside attention"
    replaces = None
    letter = None  # Megatron builds its layer as one of attention.

    def rules(self, layer: Scope) -> Iterator[Rule]:
        yield from layer.norm("norm.", self.norm)
        yield from self._mixer(layer, "mamba_mixer", self.normed)

    def provider_args(self, arch: Architecture) -> dict[str, Any]:
        scales = (arch.multipliers.embedding, 1 / arch.multipliers.logits_divisor, *self.mixer_multipliers)
        names = ("embedding", "lm_head", "ssm_in", "ssm_out", "attention_in", "key", "attention_out")
        return {
            **{f"{name}_multiplier": by for name, by in zip(names, scales + self.attention_multipliers, strict=True)},
            "ssm_multipliers": list(self.part_multipliers),
            "mlp_multipliers": list(self.mlp_multipliers),
            "d_conv": self.kernel_size,
            "rmsnorm": self.normed,
        }

    def gaps(self, arch: Architecture) -> Iterator[str]:
        yield f"a {self.title}"
        yield from _gaps_of_the_norm(arch) if self.normed else ()


def _gaps_of_the_norm(arch: Architecture) -> Iterator[str]:
    if arch.norm_eps != _STOCK_EPSILON:
        yield f"a setting for the epsilon of the Mamba mixer's norm ({arch.norm_eps})"


def _split(tensor: Window, sizes: Mapping[str, int]) -> Iterator[tuple[str, Window]]:
    start = 0
    for part, size in sizes.items():
        yield part, tensor.rows(start, size)
        start += size


def read_sizes(config: Config, **keys: str) -> dict[str, Any]:
    """The fields of a `Mamba`, each from the key that is given for it."""
    config.require("time_step_limit", *_NO_LIMITS)
    sizes = {name: config.count(key) for name, key in keys.items()}
    if sizes["heads"] % sizes["groups"]:
        config.refuse(keys["groups"], f"It must divide {keys['heads']}.")
    return sizes


def read_prefixed_sizes(config: Config, channels: int) -> dict[str, Any]:
    """The fields of a `Mamba` of this width, from a config whose keys for them start with `mamba_`."""
    config.insist("mamba_conv_bias", True)
    config.insist("mamba_proj_bias", False)
    config = config.with_defaults(
        {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_chunk_size": 256}
    )
    keys = {"heads": "n_heads", "groups": "n_groups", "state_size": "d_state", "kernel_size": "d_conv"}
    sizes = read_sizes(config, chunk_size="mamba_chunk_size", **{name: f"mamba_{key}" for name, key in keys.items()})
    if channels % sizes["heads"]:
        config.refuse("mamba_n_heads", f"It must divide the mixer's {channels} channels.")
    config.insist("mamba_d_head", "auto", channels // sizes["heads"])
    return sizes | {"head_dim": channels // sizes["heads"]}


def read_kinds(config: Config, key: str, *known: str) -> list[str]:
    """Each layer's kind, under transformers 5's names."""
    kinds = [OLDER_KINDS.get(str(kind), str(kind)) for kind in config.items(key)]
    if set(kinds) - set(known):
        config.refuse(key, f"It must give {' or '.join(known)} for each layer.")
    return kinds

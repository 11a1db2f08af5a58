"""Attention whose `linear_qkv` holds other rows than a group's queries, one key and one value of `head_dim` each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class Projections(Block):
    replaces = "attention"
    module = "projections"
    bypassed_by: ClassVar[tuple[str, ...]] = ("flash_decode", "fused_single_qkv_rope")

    def rows(self, arch: Architecture) -> dict[str, int]:
        """For each Hugging Face projection `<letter>_proj`, the rows that one query group has of it, in order."""
        return {"q": arch.heads // arch.kv_heads * arch.head_dim, "k": arch.head_dim, "v": arch.head_dim}

    def value_dim(self, arch: Architecture) -> int:
        return arch.head_dim

    def rules(self, layer: blocks.Scope) -> Iterator[Rule]:
        arch, hidden, rows = layer.arch, layer.arch.hidden_size, self.rows(layer.arch)
        qkv = [layer.linear(f"self_attn.{part}_proj", arch.kv_heads * count, hidden) for part, count in rows.items()]
        out = layer.linear("self_attn.o_proj", hidden, arch.heads * self.value_dim(arch))
        rules = blocks.attention(layer, qkv=qkv, out=out)
        return (rule for rule in rules if "k" in rows or ".k_layernorm." not in rule.key)

    def split_sizes(self, arch: Architecture) -> dict[str, int]:
        return {"query groups": arch.kv_heads}


@dataclass(frozen=True)
class NarrowValues(Projections):
    dim: int
    sinks: str = field(default="sinks", compare=False)

    title = "values with fewer channels than the keys"

    def rows(self, arch: Architecture) -> dict[str, int]:
        return super().rows(arch) | {"v": self.dim}

    def value_dim(self, arch: Architecture) -> int:
        return self.dim

    def rules(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.with_names(super().rules(layer), sinks=self.sinks)


@dataclass(frozen=True)
class KeysAsValues(Projections):
    """The values are the keys as they are before their norm and their rope."""

    title = "keys that also serve as values"

    def rows(self, arch: Architecture) -> dict[str, int]:
        return {part: count for part, count in super().rows(arch).items() if part != "v"}


@dataclass(frozen=True)
class BorrowedKeys(Projections):
    lenders: tuple[int, ...]  # for each of its layers, the one whose keys and values it takes

    title = "layers that take the keys and values of earlier ones"
    spans_layers = True

    def rows(self, arch: Architecture) -> dict[str, int]:
        return {"q": super().rows(arch)["q"]}

    def unused_tensors(self, prefix: str) -> Iterator[str]:
        modules = ("k_proj", "v_proj", "k_norm")
        return (f"{prefix}layers.{layer}.self_attn.{module}.*" for layer in self.layers for module in modules)


@dataclass(frozen=True)
class HeadGates(Projections):
    """Each head's output is scaled by the sigmoid of one number."""

    title = "a gate for each attention head"

    def rows(self, arch: Architecture) -> dict[str, int]:
        rows = super().rows(arch)
        return {"q": rows["q"], "g": arch.heads // arch.kv_heads} | rows

"""Kimi's delta attention: a delta net that forgets each channel at a rate of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import layers_of_kind
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule

_LOWEST_BOUND = -5.0
# The keys of `linear_attn_config`, which win over these.
_IN_A_TABLE = {
    "linear_num_heads": "num_heads",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}


@dataclass(frozen=True)
class KimiDelta(Block):
    heads: int
    dim: int
    kernel_size: int
    bound: float  # the least logarithm of what a channel keeps from one token to the next

    title = "delta attention"
    replaces = "attention"
    module = "kimi_delta"
    letter = "K"
    recurrent = joined_in_memory = True
    needs = (0, 21)
    unsplit = ("context_parallel_size",)

    def rules(self, layer: Scope) -> Iterator[Rule]:
        hidden, width = layer.arch.hidden_size, self.heads * self.dim
        own = replace(layer, prefix=f"{layer.prefix}self_attn.")
        yield from layer.norm("input_layernorm.", "input_layernorm")
        kernels = own.tensor("conv1d.weight", 3 * width, 1, self.kernel_size)
        for index, part in enumerate(("query", "key", "value")):
            weight = own.linear(f"{part[0]}_proj", width, hidden).weight
            yield own.rule(f"self_attention.in_proj.weight.{part}", weight, tp_axis=0)
            kernel = own.tensor(f"{part[0]}_conv1d.weight", width, 1, self.kernel_size)
            joined = kernels.rows(index * width, width)
            yield own.rule(f"self_attention.conv1d.weight.{part}", kernel, tp_axis=0, in_memory=joined)
        yield own.rule("self_attention.beta_proj.weight", own.linear("b_proj", self.heads, hidden).weight, tp_axis=0)
        for gate in "fg":
            for name, shape, axis in (
                (f"{gate}_a_proj", (self.dim, hidden), None),
                (f"{gate}_b_proj", (width, self.dim), 0),
            ):
                yield own.rule(f"self_attention.{name}.weight", own.linear(name, *shape).weight, tp_axis=axis)
        for name, size in (("A_log", self.heads), ("dt_bias", width)):
            yield own.rule(f"self_attention.{name}", own.tensor(name, size), tp_axis=0, never_rounded=True)
        yield from own.norm("self_attention.out_norm.", "o_norm", self.dim)
        yield own.rule("self_attention.out_proj.weight", own.linear("o_proj", hidden, width).weight, tp_axis=1)

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        return {
            **{f"linear_num_{part}_heads": self.heads for part in ("key", "value")},
            **{f"linear_{part}_head_dim": self.dim for part in ("key", "value")},
            "linear_conv_kernel_dim": self.kernel_size,
            "kda_two_stage_gates": True,
            "kda_safe_gate": True,
            "kda_lower_bound": self.bound,
        }

    def split_sizes(self, arch: Architecture) -> dict[str, int]:
        return {"heads of the delta attention": self.heads}

    def gaps(self, arch: Architecture) -> Iterator[str]:
        return iter(())


def with_kimi_delta(arch: Architecture, config: Config) -> Architecture:
    kinds = ["indexed_attention" if kind == "full_attention" else kind for kind in config.items("layer_types")]
    table = config.section("linear_attn_config")
    given = {key: table.values[other] for key, other in _IN_A_TABLE.items() if other in table.values}
    config = config.overridden(layer_types=kinds, **given)
    layers = layers_of_kind(arch, config, "layer_types", ("linear_attention", "indexed_attention"))
    layers = [layer for layer in range(arch.layers) if layer % 4 != 3] if layers is None else layers
    # Where none is given, transformers has no bound, unless the table stands for one.
    bound = config.number("linear_lower_bound", _LOWEST_BOUND if table.values and table.flag("safe_gate", True) else 0)
    if not _LOWEST_BOUND <= bound < 0:
        config.defer("linear_lower_bound", f"It must be below 0, and at least {_LOWEST_BOUND}.")
    sizes = (config.count(f"linear_{key}") for key in ("num_heads", "head_dim", "conv_kernel_dim"))
    return arch.with_blocks(KimiDelta(tuple(layers), next(sizes), next(sizes), next(sizes), bound))

"""Hyper-connections: several residual streams, which attention and the MLP each mix, read and write."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.architecture.mtp import MtpNames
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class HyperConnections(Block):
    """DeepSeek's manifold-constrained ones. Megatron has them around each layer of its hybrid model."""

    count: int
    iterations: int  # of Sinkhorn's, which make the mixing doubly stochastic
    learned_end: bool  # whether gates join the streams after the last layer, and not their mean
    wide_matrices: bool = field(default=True, compare=False)  # float32 in any model's files, as its vectors are

    title = "hyper-connections"
    needs = (0, 21)

    @property
    def streams(self) -> int:
        return self.count

    def rules(self, layer: Scope) -> Iterator[Rule]:
        outputs, width = self.count * (self.count + 2), self.count * layer.arch.hidden_size
        for ours, theirs in (("self_attention", "hc_attn"), ("mlp", "hc_ffn")):
            scales = layer.tensor(f"{theirs}_scale", 3)
            parts = {
                "mapping_proj.weight": layer.tensor(f"{theirs}_fn", outputs, width),
                "bias": layer.tensor(f"{theirs}_base", outputs),
                **{f"alpha_{part}": scales.rows(row, 1) for row, part in enumerate(("pre", "post", "res"))},
            }
            for key, window in parts.items():
                kept = self.wide_matrices or len(window.shape) == 1
                yield layer.rule(f"{ours}_hyper_connection.{key}", window, never_rounded=kept)

    def model_rules(self, model: Scope, prefix: str) -> Iterator[Rule]:
        yield from self.end_rules(replace(model, prefix=prefix), "decoder.")

    def end_rules(self, scope: Scope, key: str) -> Iterator[Rule]:
        shapes = {"fn": (self.count, self.count * scope.arch.hidden_size), "base": (self.count,), "scale": (1,)}
        for part, shape in shapes.items() if self.learned_end else ():
            yield scope.rule(f"{key}hc_head_{part}", scope.tensor(f"hc_head_{part}", *shape), never_rounded=True)

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        return {
            "enable_mhc_connections": True,
            "mhc_num_residual_streams": self.count,
            "mhc_sinkhorn_iterations": self.iterations,
            "mhc_learned_output_contract": self.learned_end,
            "mhc_norm_eps_inside_sqrt": True,
        }

    def gaps(self, arch: Architecture) -> Iterator[str]:
        return iter(())


def with_hyper_connections(arch: Architecture, config: Config, learned_end: bool) -> Architecture:
    """DeepSeek's have a `learned_end`. GLM's have neither that, nor float32 matrices, nor a part in MTP."""
    config.require("hc_eps", 1e-6)
    if learned_end:
        config.require("rms_norm_eps", 1e-6)  # Megatron adds it to those gates, where transformers adds hc_eps.
    sizes = config.count("hc_mult", 4), config.count("hc_sinkhorn_iters", 20)
    layers = (*range(arch.layers), *[MTP] * learned_end)
    return arch.with_blocks(HyperConnections(layers, *sizes, learned_end, wide_matrices=learned_end))


class MtpOnStreams(MtpNames):
    """Layers for multi-token prediction that take all streams. Its names are those within `layer`."""

    def rules(self, arch: Architecture) -> Iterator[Rule]:
        hidden = arch.hidden_size
        connections = next(block for block in arch.blocks if isinstance(block, HyperConnections))
        for n, layer in enumerate(self.layers(arch)):
            scope = Scope(arch, layer.prefix, key_prefix=f"mtp.layers.{n}.")
            for half, norm in (("e", self.embedding_norm), ("h", self.hidden_norm)):
                yield from scope.norm(f"{half}norm.", norm)
                yield from scope.column(f"{half}_proj", [scope.linear(f"{half}_proj", hidden, hidden)])
            yield from connections.end_rules(scope, "")
            yield from scope.norm("final_layernorm.", str(self.final_norm))

    def outer_tensors(self, arch: Architecture) -> list[str]:
        return [self._sign(0)]

    def count_in(self, names: Container[str], arch: Architecture) -> int:
        return next(n for n in count() if self._sign(n) not in names)

    def _sign(self, n: int) -> str:
        return f"{self.layer.format(n=n)}{self.projection}.weight"

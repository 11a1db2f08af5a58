"""Qwen's residual streams, which gates join before attention and the MLP, in the place of the norms."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.architecture.mtp import MtpNames
from mcore_bridge.mapping.rules import Rule

_END = "hyper_connection_mixer"


@dataclass(frozen=True)
class GatedStreams(Block):
    count: int
    rank: int  # of the gates' two matrices

    title = "gated residual streams"
    module = "gated_streams"
    bypassed_by = ("overlap_moe_expert_parallel_comm", "inference_fuse_tp_communication")

    @property
    def streams(self) -> int:
        return self.count

    def rules(self, layer: Scope) -> Iterator[Rule]:
        for key, name in (("self_attention", "attn"), ("mlp", "mlp")):
            yield from self.gate_rules(layer, f"{key}_hyper_connection", f"{name}_hyper_connection", writes=True)

    def model_rules(self, model: Scope, prefix: str) -> Iterator[Rule]:
        return self.gate_rules(model, "decoder.final_norm", prefix + _END)

    def gate_rules(self, scope: Scope, key: str, name: str, writes: bool = False) -> Iterator[Rule]:
        width = self.count * scope.arch.hidden_size
        shapes = {
            "hc_norm": (width,),
            "input_mix_weight_down": (self.rank, width),
            "input_mix_weight_up": (width, self.rank),
            **({"block_inject_weight": (self.count, width)} if writes else {}),
        }
        for module, shape in shapes.items():
            yield scope.rule(f"{key}.{module}.weight", scope.tensor(f"{name}.{module}.weight", *shape))


def with_gated_streams(arch: Architecture, config: Config) -> Architecture:
    block = GatedStreams((*range(arch.layers), MTP), config.count("hc_count", minimum=2), config.count("hc_lowrank"))
    return replace(arch, norms=replace(arch.norms, before=False)).with_blocks(block)


class MtpOnGatedStreams(MtpNames):
    """One layer for multi-token prediction that takes all streams. `projection` is how its two names start."""

    def rules(self, arch: Architecture) -> Iterator[Rule]:
        hidden, scope = arch.hidden_size, Scope(arch, key_prefix="mtp.layers.0.")
        for block in (block for block in arch.blocks if isinstance(block, GatedStreams) and arch.mtp_layers):
            yield from scope.norm("enorm.", self.embedding_norm)
            yield from scope.norm("hnorm.", self.hidden_norm, block.count * hidden)
            for key, half in (("e_proj", "embedding"), ("h_proj", "hidden")):
                yield scope.rule(f"{key}.weight", scope.linear(f"{self.projection}_{half}", hidden, hidden).weight)
            yield from block.gate_rules(scope, _END, str(self.final_norm))

    def outer_tensors(self, arch: Architecture) -> list[str]:
        return [f"{self.projection}_hidden.weight"]

    def count_in(self, names: Container[str], arch: Architecture) -> int:
        return int(f"{self.projection}_hidden.weight" in names)

from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import with_experts
from mcore_bridge.families.granite import Granite
from mcore_bridge.mapping.rules import Rule


class GraniteMoe(Granite):
    model_type = "granitemoe"
    model_class = "GraniteMoeForCausalLM"
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}
    renamed = {"router.layer": "router"}
    expert_module = (r"\.((input|output)_linear\.weight$|experts\..*)", ".experts")

    def read(self, config: Config) -> Architecture:
        arch = replace(super().read(config), mlp_bias=False)
        return with_experts(arch, config, "intermediate_size", range(arch.layers))

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "block_sparse_moe.router.layer")
        yield from blocks.fused_experts(
            layer, "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
        )

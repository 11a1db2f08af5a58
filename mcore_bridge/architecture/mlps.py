"""Blocks that change what an MLP or a mixture of experts computes."""

from collections.abc import Iterator
from dataclasses import dataclass

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class Limits(Block):
    """Clamps the gate from above after its SiLU, and the other half on both sides. 0 stands for no limit."""

    of_experts: tuple[float, ...]  # for each of its layers
    of_others: tuple[float, ...]  # likewise, for a shared expert or a plain MLP

    title = "limits on the activations, layer by layer"
    module = "mlps"
    changes_parameters = False
    bypassed_by = ("use_transformer_engine_op_fuser",)


@dataclass(frozen=True)
class WeightedInputs(Block):
    """The chosen experts' sigmoid scores are not normalised, and they scale the experts' inputs."""

    title = "routing weights on the experts' inputs"
    module = "mlps"
    changes_parameters = False


@dataclass(frozen=True)
class ExpertsBesideMlp(Block):
    """A plain MLP, the router and the experts, each with norms of its own. The MLP is Megatron's shared expert."""

    title = "an MLP and experts side by side, each between norms of its own"
    replaces = "mlp"
    module = "mlps"
    bypassed_by = ("moe_shared_expert_overlap", "overlap_moe_expert_parallel_comm")

    def rules(self, layer: blocks.Scope) -> Iterator[Rule]:
        moe, hidden = layer.arch.moe, layer.arch.hidden_size
        assert moe is not None
        yield from layer.norm("pre_shared_expert_layernorm.", "pre_feedforward_layernorm")
        yield from blocks.shared_expert(layer, "mlp")
        yield from layer.norm("mlp.post_shared_expert_layernorm.", "post_feedforward_layernorm_1")
        yield layer.rule("mlp.router.scale", layer.tensor("router.scale", hidden))
        gate = layer.linear("router.proj", moe.experts, hidden)
        yield layer.rule("mlp.router.weight", gate.weight)
        yield from layer.bias("mlp.router.bias", [gate.bias], False)
        yield layer.rule("mlp.router.per_expert_scale", layer.tensor("router.per_expert_scale", moe.experts))
        yield from layer.norm("pre_mlp_layernorm.", "pre_feedforward_layernorm_2")
        yield from blocks.fused_experts(layer, "experts.gate_up_proj", "experts.down_proj")
        yield from layer.norm("mlp.post_moe_layernorm.", "post_feedforward_layernorm_2")

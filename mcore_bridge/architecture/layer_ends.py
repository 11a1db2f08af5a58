"""Blocks that act on a layer's output, after its MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class LayerInputs(Block):
    """Each layer gets an embedding of its own for each token, through a gate."""

    dim: int
    tokens: int  # the rows of their table

    title = "an embedding for each layer"
    module = "layer_ends"
    spans_layers = True
    bypassed_by = ("overlap_moe_expert_parallel_comm",)

    def rules(self, layer: Scope) -> Iterator[Rule]:
        hidden = layer.arch.hidden_size
        for name, shape in (("per_layer_input_gate", (self.dim, hidden)), ("per_layer_projection", (hidden, self.dim))):
            yield layer.rule(f"{name}.weight", layer.tensor(f"{name}.weight", *shape))
        yield from layer.norm("post_per_layer_input_norm.", "post_per_layer_input_norm")

    def model_rules(self, model: Scope, prefix: str) -> Iterator[Rule]:
        width = len(self.layers) * self.dim
        table = model.tensor(f"{prefix}embed_tokens_per_layer.weight", self.tokens, width)
        yield model.rule("per_layer_embedding.weight", table, tp_axis=0, vocabulary=True)
        projection = model.tensor(f"{prefix}per_layer_model_projection.weight", width, model.arch.hidden_size)
        yield model.rule("per_layer_model_proj.weight", projection)
        yield from model.norm("per_layer_proj_norm.", f"{prefix}per_layer_projection_norm", self.dim)


@dataclass(frozen=True)
class LayerScale(Block):
    """A stored number that is not trained multiplies the layer's whole output."""

    title = "a multiplier of each layer's output"
    module = "layer_ends"
    bypassed_by = ("overlap_moe_expert_parallel_comm",)

    def rules(self, layer: Scope) -> Iterator[Rule]:
        yield layer.rule("layer_scalar", layer.tensor("layer_scalar", 1))

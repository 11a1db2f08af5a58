"""Rules: what each parameter of a Megatron model is made of."""

from collections.abc import Iterable
from dataclasses import dataclass

from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.links import Link, Window

LAYERS = "decoder.layers."
EXPERTS = "mlp.experts.experts."


@dataclass(frozen=True, slots=True)
class Rule:
    """One unsharded Megatron parameter, of one layer and one expert.

    A rule without links is a parameter that Megatron insists on and the Hugging Face model
    lacks. It is zero, and so has no effect.
    """

    key: str  # Transformer Engine's name, relative to the layer or the expert if there is one
    shape: Shape
    links: tuple[Link, ...]  # near: this parameter; far: a Hugging Face tensor
    layer: int | None = None
    expert: int | None = None
    local_key: str | None = None  # its name on disk under the local layer spec, where that differs
    tp_axis: int | None = None
    gated: bool = False  # all gate rows, then all up rows; tensor parallelism splits each half
    vocabulary: bool = False  # Megatron may pad its rows
    key_prefix: str = ""  # what its name starts with, outside the decoder or in a model with a vision tower
    copies: tuple[str, ...] = ()  # further Hugging Face tensors that equal its only one
    offset: float = 0.0  # Megatron stores the Hugging Face value plus this
    never_rounded: bool = False  # it steers discrete choices or is float32 in any model, so a cast passes it by
    stack: str = LAYERS  # what `layer` counts
    experts: str = EXPERTS  # what `expert` counts
    stacked_with: tuple[int, ...] = ()  # the layers that share its tensor when they are stacked, if not all
    spare: tuple[Window, ...] = ()  # parts that another tool's model holds and never reads
    inside: str = ""  # what follows the layer's number, where another module is wrapped around the layer
    in_memory: Window | None = None  # its values in transformers' modules, if those join tensors of the files


def never_rounded(rules: Iterable[Rule]) -> frozenset[str]:
    """The Hugging Face tensors that keep their dtype when the model is cast."""
    return frozenset(link.far.name for rule in rules if rule.never_rounded for link in rule.links)


def stack_rows(pieces: Iterable[Window]) -> tuple[Shape, tuple[Link, ...]]:
    """The shape and the links of a parameter that is these windows, one below the other."""
    pieces = list(pieces)
    shape = (sum(piece.size[0] for piece in pieces), *pieces[0].size[1:])
    parameter = Window.of("", shape)
    if len(pieces) == 1:
        return shape, (Link(parameter, pieces[0]),)
    links, row = [], 0
    for piece in pieces:
        links.append(Link(parameter.rows(row, piece.size[0]), piece))
        row += piece.size[0]
    return shape, tuple(links)


def copies_in(rules: Iterable[Rule]) -> dict[str, str]:
    """The Hugging Face tensors that repeat another, each with that one's name."""
    return {copy: rule.links[0].far.name for rule in rules for copy in rule.copies}

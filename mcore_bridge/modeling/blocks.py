"""Puts an architecture's blocks into Megatron's model. Each names the file here that knows how.

That file may define `complete_layer(block, layer)`, which edits a layer's spec, `complete_model(block, model, arch)`,
which gets the built model, `settings(block)`, which gives defaults for Megatron's config, and `doubts(block)`, which
says what a user who trains it on this machine should know.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, PLACES, Block, Place


@dataclass(frozen=True)
class Layer:
    """A layer that is about to be built."""

    spec: Any
    arch: Architecture  # with this layer's own sizes
    config: Any  # likewise
    index: int | None  # None in a layer for multi-token prediction

    @property
    def parts(self) -> Any:
        return self.spec.submodules

    @property
    def mlp_parts(self) -> Any:
        mlp = self.parts.mlp
        return mlp.keywords["submodules"] if isinstance(mlp, partial) else getattr(mlp, "submodules", None)

    @property
    def on_engine(self) -> bool:
        return bool(self.config.transformer_impl == "transformer_engine")


def complete_layer(layer: Layer) -> None:
    for complete in _functions("complete_layer", layer.arch.blocks_at(layer.index)):
        complete(layer)


def complete_model(model: Any, arch: Architecture) -> None:
    for complete in _functions("complete_model", arch.blocks):
        complete(model, arch)


def settings(arch: Architecture) -> dict[str, Any]:
    return {name: value for find in _functions("settings", arch.blocks) for name, value in find().items()}


def doubts(arch: Architecture) -> list[str]:
    return [doubt for find in _functions("doubts", arch.blocks) for doubt in find()]


def layers_with(block: Block, model: Any, place: Place = "attention") -> Iterator[tuple[int | None, Any]]:
    """This rank's built layers that have the block, each with its index.

    Where Megatron has two layers for each of ours, it is the one with that `place`.
    """
    arch, half = model.architecture, PLACES.index(place)
    for layer in model.decoder.layers:
        index, own = divmod(layer.layer_number - 1, 2) if arch.halved else (layer.layer_number - 1, half)
        if index in block.layers and own == half:
            yield index, getattr(layer, "inner_layer", layer)
    for outer in model.mtp.layers if MTP in block.layers and getattr(model, "mtp_process", False) else ():
        layer = getattr(outer, "mtp_model_layer", None) or outer.transformer_layer  # The second is 0.16's name.
        layer = layer.layers[half] if arch.halved else layer
        yield None, getattr(layer, "inner_layer", layer)


def _functions(name: str, blocks: Iterable[Block]) -> Iterator[Callable[..., Any]]:
    for block in blocks:
        if function := block.module and getattr(import_module(f"{__package__}.{block.module}"), name, None):
            yield partial(function, block)

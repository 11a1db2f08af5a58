"""Layers for multi-token prediction that end with the decoder's norm, or with a head of their own."""

from typing import Any

import torch
from megatron.core import tensor_parallel

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.mtp import DecodersFinalNorm, OwnHeads
from mcore_bridge.errors import BridgeError


def complete_model(block: DecodersFinalNorm | OwnHeads, model: Any, arch: Architecture) -> None:
    if not model.mtp_process:
        return
    if not model.post_process or model.decoder.final_layernorm is None:
        raise BridgeError(f"This model has {block.title}. Put them and the decoder's last layer on the last stage.")
    if isinstance(block, OwnHeads):
        _HeadsByDepth(model)
        return
    for layer in model.mtp.layers:
        layer.final_layernorm = _Borrowed(model.decoder.final_layernorm)


class _Borrowed(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._hidden = (module,)  # In a tuple, so that its parameters are saved once.

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._hidden[0](hidden)


class _HeadsByDepth:
    """Megatron joins the outputs of all depths, and gives each to the one output layer. Its address tells which."""

    def __init__(self, model: Any) -> None:
        self._layers, self._heads, config = model.mtp.layers, dict[int, torch.Tensor](), model.config
        for layer in self._layers:
            layer.own_head = tensor_parallel.VocabParallelEmbedding(
                model.vocab_size,
                config.hidden_size,
                init_method=config.init_method,
                config=config,
                tp_group=model.pg_collection.tp,
            )
        model.decoder.register_forward_hook(lambda *_: self._heads.clear())
        model.mtp.register_forward_hook(self._note_parts)
        model.output_layer.register_forward_pre_hook(self._with_head, with_kwargs=True)

    def _note_parts(self, _block: Any, _inputs: Any, joined: torch.Tensor) -> None:
        parts = joined.chunk(1 + len(self._layers))[1:]
        self._heads = {part.data_ptr(): layer.own_head.weight for part, layer in zip(parts, self._layers, strict=True)}

    def _with_head(self, _layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        head = self._heads.pop(args[0].data_ptr(), None) if args else None
        return None if head is None else (args, kwargs | {"weight": head})

"""Hooks on the output of Megatron's layers, and the embeddings that some of them take."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layer_ends import LayerInputs, LayerScale
from mcore_bridge.architecture.megatron_args import padded_vocab_size
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with
from mcore_bridge.modeling.modules import LinearWithExtraState, whole_linear
from mcore_bridge.modeling.norms import Norm


def complete_model(block: LayerInputs | LayerScale, model: Any, arch: Architecture) -> None:
    if isinstance(block, LayerInputs):
        _Embeddings(block, model, arch)
        return
    for _, layer in layers_with(block, model):
        layer.register_buffer("layer_scalar", torch.ones(1, dtype=model.config.params_dtype))
        layer.register_forward_hook(_scaled)


def _scaled(layer: Any, _inputs: Any, output: Any) -> tuple[Any, ...]:
    return output[0] * layer.layer_scalar, *output[1:]


class _Embeddings:
    """Adds its modules to the model, and carries their output from the decoder's start to each layer."""

    def __init__(self, block: LayerInputs, model: Any, arch: Architecture) -> None:
        self._block, self._model, self._has_all_tokens = block, model, block.tokens >= arch.vocab_size
        self._stand_in = arch.tower.stand_in if arch.tower else None
        self._ids: torch.Tensor | None = None
        self._waiting: dict[int | None, torch.Tensor] = {}
        config, width = model.config, len(block.layers) * block.dim
        hidden, eps = config.hidden_size, config.layernorm_epsilon
        rows = padded_vocab_size(block.tokens, config.tensor_model_parallel_size)
        model.per_layer_embedding = tensor_parallel.VocabParallelEmbedding(
            rows, width, init_method=config.init_method, config=config, tp_group=model.pg_collection.tp
        )
        model.per_layer_model_proj = whole_linear(hidden, width, config, LinearWithExtraState)
        model.per_layer_proj_norm = Norm(config, block.dim, eps)
        model.embedding.register_forward_pre_hook(self._note_tokens, with_kwargs=True)
        model.decoder.register_forward_pre_hook(self._embed, with_kwargs=True)
        for index, layer in layers_with(block, model):
            layer.per_layer_input_gate = whole_linear(hidden, block.dim, config)
            layer.per_layer_projection = whole_linear(block.dim, hidden, config)
            layer.post_per_layer_input_norm = Norm(config, hidden, eps)
            layer.register_forward_hook(partial(self._add, index))

    def _note_tokens(self, _embedding: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._ids = args[0] if args else kwargs["input_ids"]

    def _embed(self, _decoder: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        block, model, hidden = self._block, self._model, kwargs["hidden_states"]
        ids, self._ids = self._ids, None
        if ids is None:
            raise BridgeError(f"This model has {block.title}, which it looks up by token. Pass no decoder_input.")
        if not self._has_all_tokens and ids.max() >= block.tokens:
            raise BridgeError(f"This model has {block.title} for {block.tokens:,} tokens, and not for {ids.max():,}.")
        looked_up = model.per_layer_embedding(ids).transpose(0, 1)
        if self._stand_in is not None:  # An image's tokens take the pad token's row, which transformers never trains.
            looked_up = torch.where((ids == self._stand_in).T.unsqueeze(-1), looked_up.detach(), looked_up)
        if len(looked_up) > len(hidden):
            looked_up = tensor_parallel.scatter_to_sequence_parallel_region(looked_up.contiguous())
        projected = (model.per_layer_model_proj(hidden) * hidden.shape[-1] ** -0.5).unflatten(-1, (-1, block.dim))
        both = (model.per_layer_proj_norm(projected) + looked_up.reshape(projected.shape) * block.dim**0.5) * 0.5**0.5
        self._waiting = dict(zip(block.layers, both.unbind(-2), strict=True))

    def _add(self, index: int | None, layer: Any, _inputs: Any, output: Any) -> tuple[Any, ...]:
        gated = layer.config.activation_func(layer.per_layer_input_gate(output[0])) * self._waiting.pop(index)
        return output[0] + layer.post_per_layer_input_norm(layer.per_layer_projection(gated)), *output[1:]

"""Gated residual streams. A gate stands where Megatron's layer has a norm, and where it adds to the residual."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.gated_streams import GatedStreams
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with
from mcore_bridge.modeling.modules import LinearWithExtraState, whole_linear
from mcore_bridge.modeling.norms import Norm, NormOfEachStream


def complete_model(block: GatedStreams, model: Any, arch: Architecture) -> None:
    config, decoder = model.config, model.decoder
    for _, layer in layers_with(block, model):
        first = layer.self_attention_hyper_connection = Gate(block, config, writes=True)
        second = layer.mlp_hyper_connection = Gate(block, config, writes=True)
        _replace(
            layer, input_layernorm=first, self_attn_bda=first.adder, pre_mlp_layernorm=second, mlp_bda=second.adder
        )
    if model.pre_process:
        decoder.register_forward_pre_hook(partial(_spread, block.count), with_kwargs=True)
    if decoder.final_layernorm is not None:
        decoder.final_norm = Gate(block, config)
        _replace(decoder, final_layernorm=decoder.final_norm)
    if model.mtp_process:
        _Drafts(block, model)


def _replace(owner: Any, **steps: Callable[..., Any]) -> None:
    """The steps are not registered as modules, so that a checkpoint has each gate only under its own name."""
    for name, step in steps.items():
        delattr(owner, name)
        vars(owner)[name] = step


def _spread(count: int, _decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("inference_context") is not None:
        raise BridgeError("This model's indexers and n-grams have no cache. Serve an export to generate.")
    return args, kwargs | {"hidden_states": kwargs["hidden_states"].repeat(1, 1, count)}


class Gate(torch.nn.Module):
    """Joins the streams, which lie side by side in the channels. One that `writes` also adds a branch to each."""

    def __init__(self, block: GatedStreams, config: Any, writes: bool = False) -> None:
        super().__init__()
        self.count, width = block.count, block.count * config.hidden_size
        self.hc_norm = NormOfEachStream(config, block.count)
        self.input_mix_weight_down = whole_linear(width, block.rank, config)
        self.input_mix_weight_up = whole_linear(block.rank, width, config)
        if writes:
            self.block_inject_weight = whole_linear(width, block.count, config)

    def forward(self, streams: torch.Tensor) -> torch.Tensor:
        normed = self.hc_norm(streams)
        shares = self.input_mix_weight_up(functional.silu(self.input_mix_weight_down(normed) / self.count)).sigmoid()
        return (shares * normed).unflatten(-1, (self.count, -1)).mean(-2)

    def adder(self, training: bool, fused: bool) -> Callable[..., torch.Tensor]:
        return partial(self._add, training)

    def _add(self, training: bool, branch: Any, streams: torch.Tensor, dropout: float) -> torch.Tensor:
        """It norms the streams again, so that nothing is kept between the two steps that a recomputation could miss."""
        shares = 2 * (self.block_inject_weight(self.hc_norm(streams)) / self.count).sigmoid()
        output = functional.dropout(branch[0], dropout, training)
        return streams + (shares.unsqueeze(-1) * output.unsqueeze(-2)).flatten(-2)


class _Drafts:
    """Gives the layer for multi-token prediction the streams, where Megatron would give it the decoder's output."""

    def __init__(self, block: GatedStreams, model: Any) -> None:
        if not hasattr(model.decoder, "final_norm"):
            raise BridgeError(
                f"This model has {block.title}. Put its layer for multi-token prediction on the same pipeline stage "
                "as the decoder's last layer."
            )
        (layer,), config, hidden = model.mtp.layers, model.config, model.config.hidden_size
        self._streams: list[torch.Tensor] = []
        del layer.eh_proj
        # One norm of all streams, as in SGLang and ms-swift. transformers norms each stream.
        layer.hnorm = Norm(config, block.count * hidden, config.layernorm_epsilon)
        layer.e_proj, layer.h_proj = (whole_linear(hidden, hidden, config, LinearWithExtraState) for _ in range(2))
        layer.hyper_connection_mixer = Gate(block, config)
        _replace(layer, final_layernorm=layer.hyper_connection_mixer)
        layer._concat_embeddings = partial(_with_next_token, layer)
        model.decoder.final_norm.register_forward_pre_hook(lambda _, inputs: self._streams.extend(inputs))
        model.register_forward_hook(lambda *_: self._streams.clear(), always_call=True)
        layer.register_forward_pre_hook(self._with_streams, with_kwargs=True)

    def _with_streams(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        streams = self._streams.pop()
        streams = streams.detach() if getattr(layer.config, "mtp_detach_heads", False) else streams
        return args, kwargs | {"hidden_states": streams}


def _with_next_token(layer: Any, streams: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
    token = layer.e_proj(layer.enorm(embedded)).unsqueeze(-2)
    return (layer.h_proj(layer.hnorm(streams).unflatten(-1, (-1, token.shape[-1]))) + token).flatten(-2)

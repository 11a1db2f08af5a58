"""Megatron's delta attention, also where flash-linear-attention's kernels cannot run."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core.ssm.gated_delta_net import common, kda
from megatron.core.ssm.kda_layer_config import KDALayerConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec

from mcore_bridge.architecture.kimi_delta import KimiDelta
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import Layer
from mcore_bridge.modeling.modules import DuplicatedLinear
from mcore_bridge.modeling.norms import Norm
from mcore_bridge.modeling.packages import l2norm

_CHUNK = 16  # Each pair of a chunk's tokens takes the memory of a token.


def complete_layer(block: KimiDelta, layer: Layer) -> None:
    columns = dict.fromkeys(("in_proj", "beta_proj", "f_b_proj", "g_b_proj"), ColumnParallelLinear)
    whole = dict.fromkeys(("f_a_proj", "g_a_proj"), DuplicatedLinear)
    parts = kda.KimiDeltaAttentionSubmodules(**columns, **whole, out_norm=Norm, out_proj=RowParallelLinear)
    params = {"settings": block.megatron_args(layer.arch)}
    layer.parts.self_attention = ModuleSpec(module=DeltaAttention, params=params, submodules=parts)


def doubts(block: KimiDelta) -> Iterator[str]:
    if torch.cuda.is_available() and not kda.HAVE_FLA_KDA:
        yield "The delta attention runs in plain torch, which is slow. Install flash-linear-attention to train it."


class DeltaAttention(kda.KimiDeltaAttention):
    """The kernels need a GPU, and none of them computes in true float32."""

    def __init__(self, config: Any, *args: Any, settings: dict[str, Any], **kwargs: Any) -> None:
        own = KDALayerConfig.from_config(config)
        vars(own).update(settings)
        plain = not (torch.cuda.is_available() and kda.HAVE_FLA_KDA) or config.params_dtype == torch.float32
        own.deterministic_mode |= plain  # That chooses torch's convolution.
        with (
            mock.patch.multiple(
                kda, HAVE_FLA=True, HAVE_FLA_KDA=True, chunk_kda=delta_rule if plain else kda.chunk_kda
            ),
            mock.patch.object(common, "HAVE_FLA", True),
        ):
            super().__init__(own, *args, **kwargs)
        if plain:
            self._apply_gated_norm = self._plain_gated_norm

    def forward(self, *args: Any, inference_context: Any = None, **kwargs: Any) -> Any:
        if inference_context is not None:
            raise BridgeError("This model's delta attention has no cache. Serve an export to generate.")
        return super().forward(*args, **kwargs)

    def _plain_gated_norm(self, heads: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return (self.out_norm(heads) * gate.float().sigmoid()).type_as(heads)


def delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, lower_bound: float, **given: Any) -> tuple[Any, None]:
    """flash-linear-attention's `chunk_kda` as Megatron calls it, on tensors of [batch, tokens, heads, channels]."""
    heads, dim = q.shape[2:]
    logs = lower_bound * (given["A_log"].exp()[:, None] * (g.float() + given["dt_bias"].view(heads, dim))).sigmoid()
    inputs = l2norm(q.float()) * dim**-0.5, l2norm(k.float()), v.float(), logs, beta.unsqueeze(-1)
    state, outputs = logs.new_zeros(len(q), heads, dim, dim), []
    for query, key, value, log, rate in zip(*(x.transpose(1, 2).split(_CHUNK, 2) for x in inputs), strict=True):
        since_start = log.cumsum(2)
        # [query's token, key's token, channel]. Pairs in the wrong order are dropped below.
        faded = key.unsqueeze(2) * (since_start.unsqueeze(3) - since_start.unsqueeze(2)).clamp(max=0).exp()
        overlaps, scores = ((faded @ side.unsqueeze(-1)).squeeze(-1) for side in (key, query))
        errors = rate * (value - (key * since_start.exp()) @ state)
        written = torch.linalg.solve_triangular((rate * overlaps).tril(-1), errors, upper=False, unitriangular=True)
        outputs.append((query * since_start.exp()) @ state + scores.tril() @ written)
        state = since_start[:, :, -1].exp().unsqueeze(-1) * state + faded[:, :, -1].mT @ written
    return torch.cat(outputs, 2).transpose(1, 2).type_as(v), None

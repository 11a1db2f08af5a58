"""Megatron's Mamba mixer, also where mamba-ssm's kernels cannot run, and in the place of attention or beside it."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.ssm import mamba_context_parallel
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn import functional

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.mamba import Mamba, MambaBesideAttention
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import Layer, layers_with
from mcore_bridge.modeling.hybrid import fits_hybrid_model
from mcore_bridge.modeling.norms import Norm
from mcore_bridge.modeling.packages import megatron_module

_FUSED_NORM = "mixer.in_proj.layer_norm_"


def _import_mixer() -> Any:
    """Its module imports Triton's kernels for dynamic batching, also where Triton is not installed."""
    kernels = "megatron.core.inference.contexts.attention_context.triton.tensor_ops"
    if find_spec("triton") or kernels in sys.modules:
        return megatron_module("ssm.mamba_mixer")
    sys.modules[kernels] = mock.Mock()
    try:
        return megatron_module("ssm.mamba_mixer")
    finally:
        del sys.modules[kernels]


mamba_mixer: Any = _import_mixer()


def complete_layer(block: Mamba, layer: Layer) -> None:
    parts, beside = layer.parts, isinstance(block, MambaBesideAttention)
    column, row = ColumnParallelLinear, RowParallelLinear
    if layer.on_engine:
        from megatron.core.extensions import transformer_engine as engine

        column = engine.TEColumnParallelLinear if beside else engine.TELayerNormColumnParallelLinear
        row = engine.TERowParallelLinear
    mixer = ModuleSpec(
        module=Mixer if _takes_kernels(layer.config) else PlainMixer,
        params={"block": block},
        submodules=mamba_mixer.MambaMixerSubmodules(in_proj=column, out_proj=row),
    )
    if beside:
        parts.input_layernorm, parts.self_attention.submodules.linear_qkv = Norm, column
        parts.self_attention.module = AttentionBesideMixer
        parts.self_attention.params |= {"block": block, "mixer": mixer}
        parts.sharded_state_dict_keys_map |= {"input_layernorm.": "norm.", "self_attention.mixer.": "mamba_mixer."}
    elif fits_hybrid_model(layer.arch, layer.config) and layer.arch.lacks("mlp", layer.index):
        keys = {"norm.": _FUSED_NORM}
        own = MambaLayerSubmodules(mixer=mixer, mamba_bda=parts.self_attn_bda, sharded_state_dict_keys_map=keys)
        if not layer.on_engine:
            own.norm = _NormOfAMixer
        layer.spec.module, layer.spec.submodules = MambaLayer, own
    else:
        parts.self_attention = mixer
        parts.sharded_state_dict_keys_map |= {"input_layernorm.": _FUSED_NORM, "self_attention.": "mixer."}


def complete_model(block: Mamba, model: Any, arch: Architecture) -> None:
    if isinstance(block, MambaBesideAttention):
        gate, output = block.mlp_multipliers
        for _, layer in layers_with(block, model):
            channels = layer.mlp.linear_fc1.weight.shape[0] // 2
            layer.mlp.linear_fc1.register_forward_hook(partial(_scale_parts, [channels, channels], (gate, 1.0)))
            layer.mlp.register_forward_hook(lambda _, __, result: _scaled(result, output))


def doubts(block: Mamba) -> Iterator[str]:
    if torch.cuda.is_available() and not _has_kernels():
        yield "The Mamba mixer runs in plain torch, which is slow. Install mamba-ssm and causal-conv1d to train it."


def _takes_kernels(config: Any) -> bool:
    return _has_kernels() and config.params_dtype != torch.float32


def _has_kernels() -> bool:
    return torch.cuda.is_available() and mamba_mixer.HAVE_MAMBA_SSM and mamba_mixer.causal_conv1d_fn is not None


class _NormOfAMixer(Norm):
    """Version 0.16 gives a Mamba layer's norm no epsilon."""

    def __init__(self, config: Any, hidden_size: int, **_: Any) -> None:
        super().__init__(config, hidden_size, config.layernorm_epsilon)


class Mixer(mamba_mixer.MambaMixer):
    """Takes the settings that Megatron's config lacks, and the arguments that a layer gives its attention."""

    def __init__(self, config: Any, submodules: Any, block: Mamba, layer_number: int, pg_collection: Any, **more: Any):
        super().__init__(
            config,
            submodules,
            config.hidden_size,
            d_conv=block.kernel_size,
            rmsnorm=getattr(block, "normed", True),
            chunk_size=block.chunk_size,
            layer_number=layer_number,
            pg_collection=pg_collection,
            **{name: more[name] for name in ("pp_layer_offset", "name") if more.get(name)},
        )
        if self.rmsnorm:
            self.norm.eps = config.layernorm_epsilon
        for parameter in (self.A_log, self.D):  # Megatron makes them in float32, and its `Float16Module` casts them.
            parameter.data = parameter.data.to(config.params_dtype)

    def forward(
        self, hidden: torch.Tensor, inference_context: Any = None, packed_seq_params: Any = None, **_: Any
    ) -> Any:
        return super().forward(hidden, inference_context, packed_seq_params=packed_seq_params)


class PlainMixer(Mixer):
    """Has the convolution, the scan and the norm in plain torch. No kernel of theirs computes in true float32."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:  # Megatron insists on packages that only its kernels' path needs.
            stack.enter_context(mock.patch.multiple(mamba_mixer, HAVE_MAMBA_SSM=True, HAVE_EINOPS=True))
            stack.enter_context(mock.patch.object(mamba_mixer, "ExtendedRMSNorm", _NormOfGroups))
            if config.context_parallel_size == 1:
                stack.enter_context(mock.patch.object(mamba_context_parallel, "HAVE_EINOPS", True))
            super().__init__(config, *args, **kwargs)
        self.use_mem_eff_path = True

    def forward(
        self, hidden: torch.Tensor, inference_context: Any = None, packed_seq_params: Any = None, **_: Any
    ) -> Any:
        if inference_context is not None or packed_seq_params is not None:
            raise BridgeError(
                "The Mamba mixer takes a cache or packed_seq_params only with mamba-ssm and causal-conv1d, on a GPU "
                "and in 16 bits. Pass whole documents, each in a row of its own."
            )
        return super().forward(hidden)

    def refresh_cache(self) -> None:
        """Version 0.21 copies parameters for its decoding kernels on each `eval()`, and needs einops for that."""

    def _ssm_training(self, projected: torch.Tensor, *_: Any, batch_first: bool = False, **more: Any) -> torch.Tensor:
        own = more.get("runtime_cp") or self.cp
        channels, states = own.d_inner_local_tpcp, own.ngroups_local_tpcp * self.d_state
        rows = (projected if batch_first else projected.transpose(0, 1)).float()
        gate, mixed, steps = rows.split([channels, channels + 2 * states, own.nheads_local_tpcp], -1)
        kernel, bias = own.get_conv1d_weight().float(), own.get_conv1d_bias().float()
        mixed = functional.conv1d(functional.pad(mixed.mT, (self.d_conv - 1, 0)), kernel, bias, groups=len(kernel))
        values, writers, readers = functional.silu(mixed.mT).split([channels, states, states], -1)
        values, steps = values.unflatten(-1, (-1, self.headdim)), functional.softplus(steps + own.get_dt_bias().float())
        output = _scan(
            values * steps[..., None],
            -own.get_A_log().float().exp() * steps,
            writers.unflatten(-1, (-1, self.d_state)),
            readers.unflatten(-1, (-1, self.d_state)),
            self.chunk_size,
        )
        output = (output + values * own.get_D().float()[:, None]).flatten(-2) * functional.silu(gate)
        output = own.post_conv_ssm((output if batch_first else output.transpose(0, 1)).contiguous())
        return (self.norm(output) if self.rmsnorm else output).type_as(projected)


def _scan(
    values: torch.Tensor, log_decays: torch.Tensor, writers: torch.Tensor, readers: torch.Tensor, chunk_size: int
) -> torch.Tensor:
    """For each token, `state = decay * state + outer(value, writer)`, and its output is `state @ reader`.

    Within a chunk that is causal attention with decaying weights, and only the state passes to the next. `values` is
    [batch, tokens, heads, channels], and the last two are [batch, tokens, groups, state size].
    """
    values, log_decays = (tensor.unflatten(2, (writers.shape[2], -1)) for tensor in (values, log_decays))
    state, outputs = values.new_zeros(len(values), *values.shape[2:], writers.shape[-1]), []
    chunks = (tensor.split(chunk_size, 1) for tensor in (values, log_decays, writers, readers))
    for value, log_decay, writer, reader in zip(*chunks, strict=True):
        log_decay = log_decay.movedim(1, -1)
        # Summed anew from each token on, since differences of one long sum would lose the small terms.
        between = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1]).tril(-1).cumsum(-2).exp().tril()
        since_start = log_decay.cumsum(-1).exp()
        weights = torch.einsum("btgn,bsgn->bgts", reader, writer)[:, :, None] * between
        carried = torch.einsum("btgn,bghpn->btghp", reader, state) * since_start.movedim(-1, 1)[..., None]
        outputs.append(torch.einsum("bghts,bsghp->btghp", weights, value) + carried)
        added = torch.einsum("bsghp,bsgn->bghpn", value * between[..., -1, :].movedim(-1, 1)[..., None], writer)
        state = state * since_start[..., -1, None, None] + added
    return torch.cat(outputs, 1).flatten(2, 3)


class _NormOfGroups(torch.nn.Module):
    """An RMSNorm of each group of channels. A tensor-parallel rank has whole groups."""

    def __init__(self, size: int, eps: float, group_size: int, device: Any, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        groups = values.unflatten(-1, (-1, self.group_size))
        return functional.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        groups = {"tp_group": parallel_state.get_tensor_model_parallel_group(), "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)


class AttentionBesideMixer(SelfAttention):
    def __init__(self, config: Any, *args: Any, block: MambaBesideAttention, mixer: Any, **kwargs: Any) -> None:
        own = copy.copy(config)
        own.softmax_scale = block.attention_multipliers[1] * (config.softmax_scale or config.kv_channels**-0.5)
        super().__init__(own, *args, **kwargs)
        self.block = block
        self.mixer = build_module(mixer, config, layer_number=self.layer_number, pg_collection=self.pg_collection)
        sizes = [size // config.tensor_model_parallel_size for size in block.parts.values()]
        self.mixer.in_proj.register_forward_hook(partial(_scale_parts, sizes, block.part_multipliers))

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inference_context") is not None:
            raise BridgeError(
                "Megatron's cache has no room for both attention and a Mamba mixer in a layer. Pass none."
            )
        attention_in, _, attention_out = self.block.attention_multipliers
        mixer_in, mixer_out = self.block.mixer_multipliers
        mixed, _ = self.mixer(hidden * mixer_in, packed_seq_params=kwargs.get("packed_seq_params"))
        attended, bias = _scaled(super().forward(hidden * attention_in, *args, **kwargs), attention_out)
        return attended + mixed * mixer_out, bias


def _scaled(result: Any, multiplier: float) -> Any:
    """A Megatron layer's output and its bias, if it has one."""
    return tuple(None if tensor is None else tensor * multiplier for tensor in result)


def _scale_parts(sizes: list[int], multipliers: tuple[float, ...], _layer: Any, _inputs: Any, result: Any) -> Any:
    def scale(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([part * by for part, by in zip(tensor.split(sizes, -1), multipliers, strict=True)], -1)

    return tuple(None if tensor is None else scale(tensor) for tensor in result)

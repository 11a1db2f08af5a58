"""Builds megatron-core's hybrid model, which is `MambaModel` in version 0.16 and `HybridModel` since."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.ssm import mamba_block
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint

from mcore_bridge.architecture import hybrid
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import NoAttention, NoMlp
from mcore_bridge.architecture.rope import YarnScaling
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling import absent
from mcore_bridge.modeling.arrangement import Arrangement
from mcore_bridge.modeling.blocks import Layer
from mcore_bridge.modeling.inputs import CheckedModel, run_checked
from mcore_bridge.modeling.vision import WithTower

try:
    from megatron.core.models.hybrid.hybrid_model import HybridModel
except ImportError:
    from megatron.core.models.mamba import MambaModel as HybridModel

_FORWARD = inspect.signature(HybridModel.forward)
_IS_NEWER = "compute_mtp_loss" in _FORWARD.parameters


def fits_hybrid_model(arch: Architecture, config: TransformerConfig) -> bool:
    """Whether Megatron's hybrid model is built. It would ignore these settings, or fail on them."""
    places_layers = (
        config.virtual_pipeline_model_parallel_size
        or config.pipeline_model_parallel_layout
        or config.account_for_embedding_in_pipeline_split
        or config.account_for_loss_in_pipeline_split
    )
    other_rope = not arch.latent and (arch.rope.interleaved or isinstance(arch.rope.scaling, YarnScaling))
    too_old = not _IS_NEWER and (arch.mtp_layers or config.recompute_granularity == "full")
    return arch.in_hybrid_model and not (places_layers or other_rope or too_old)


def build_hybrid(config: TransformerConfig, block: Any, mtp_block_spec: Any, arch: Architecture, **options: Any) -> Any:
    """Takes the arguments of `GPTModel`, which stands in where the hybrid model cannot do what is asked."""
    if arch.halved and not fits_hybrid_model(arch, config):
        raise BridgeError(
            "This model is built only as Megatron's hybrid model, here without virtual stages, a pipeline layout and "
            "the account_for options. Place its layers with num_layers_in_first_pipeline_stage and the like."
        )
    if not fits_hybrid_model(arch, config):
        return GptWithHybridKeys(config, block, mtp_block_spec=mtp_block_spec, **options)
    layers = _stack(block.layer_specs, config)
    spec = ModuleSpec(module=mamba_block.MambaStack, submodules=layers)
    if _IS_NEWER:
        layers.final_norm, layers.mtp_block_spec = block.layer_norm, mtp_block_spec
        if mtp_block_spec:
            layers.mtp_stack_submodules = _stack(list(_mtp_halves(mtp_block_spec, arch, config)))
            for outer in (spec.submodules for spec in mtp_block_spec.layer_specs):
                outer.e_proj = outer.eh_proj  # These two take its place where there are several streams.
                outer.h_proj = _LinearOfStreams if outer.eh_proj is ColumnParallelLinear else outer.eh_proj
            for outer in mtp_block_spec.layer_specs if arch.streams > 1 and not arch.streams_in_mtp else ():
                outer.module, outer.params = _OnOneStream, {"kind": MultiTokenPredictionLayer}
        options["hybrid_layer_pattern"] = _with_stages(arch, config)
    else:
        options["hybrid_override_pattern"] = hybrid.pattern(arch)
        del options["vp_stage"]
    # Version 0.16 knows no other final norm than Transformer Engine's.
    with nullcontext() if _IS_NEWER else mock.patch.object(mamba_block, "TENorm", block.layer_norm):
        kind = partial(HybridWithTower, tower=arch.tower) if arch.tower else CheckedHybridModel
        model = kind(config, spec, **options)
    if model.mtp_process and arch.streams > 1 and not arch.streams_in_mtp:
        model.mtp.register_forward_pre_hook(_without_streams, with_kwargs=True)
    return model


class _OnOneStream:
    """Megatron would give a layer for multi-token prediction hyper-connections wherever the decoder has them."""

    def __new__(cls, kind: type, config: TransformerConfig, **options: Any) -> Any:
        plain = copy.copy(config)
        plain.enable_mhc_connections = False
        return kind(plain, **options)


def _without_streams(_block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {"mhc_multistream": None}


def _stack(specs: Sequence[Any], config: TransformerConfig | None = None) -> Any:
    """Megatron has one spec for each kind of layer. These give each layer the next of `specs`."""
    queue = ModuleSpec(module=_NextLayer, params={"specs": iter(specs), "shared": config})
    stack = mamba_block.MambaStackSubmodules
    return stack(**{kind.name: queue for kind in fields(stack) if kind.name.endswith("_layer")})


class _LinearOfStreams(ColumnParallelLinear):
    """The local spec's layer has no gradient for an input with a fourth axis."""

    def forward(self, streams: torch.Tensor) -> tuple[torch.Tensor, Any]:
        output, bias = super().forward(streams.flatten(1, 2))
        return output.unflatten(1, streams.shape[1:3]), bias


class _NextLayer:
    def __new__(cls, specs: Iterator[Any], shared: Any, config: Any, **options: Any) -> Any:
        # Newer versions give each layer a copy of the config, which later changes to the model's would not reach.
        return build_module(next(specs), config=shared or config, **options)


def _mtp_halves(block: Any, arch: Architecture, config: TransformerConfig) -> Iterator[Any]:
    for outer in block.layer_specs:
        for lacking in (NoMlp(()), NoAttention(())):
            half = Layer(copy.deepcopy(outer.submodules.mtp_model_layer), arch, config, None)
            absent.complete_layer(lacking, half)
            yield half.spec


def _with_stages(arch: Architecture, config: TransformerConfig) -> str:
    """The pattern, with a bar between pipeline stages unless other settings place them."""
    letters, slash, mtp = hybrid.hybrid_args(arch)["hybrid_override_pattern"].partition("/")
    if not (config.num_layers_in_first_pipeline_stage or config.num_layers_in_last_pipeline_stage):
        size = len(letters) // config.pipeline_model_parallel_size
        letters = "|".join(letters[start : start + size] for start in range(0, len(letters), size))
    return letters + slash + mtp


class CheckedHybridModel(HybridModel):
    """A hybrid model that computes what its mask and positions ask for, or raises."""

    mtp_process = False  # Version 0.16 leaves it undefined.

    @wraps(HybridModel.forward)  # Trainers read its signature.
    def forward(self, *args: Any, arrangement: Arrangement | None = None, loss_mask: Any = None, **kwargs: Any) -> Any:
        inputs = self.name_inputs(*args, **kwargs)
        run: Callable[..., Any] = self._run_newer if _IS_NEWER else self._run_older
        return run_checked(self, run, inputs | {"loss_mask": loss_mask}, arrangement)

    def name_inputs(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return dict(list(_FORWARD.bind(self, *args, **kwargs).arguments.items())[1:])

    def _run_newer(self, **inputs: Any) -> Any:
        inputs.setdefault("compute_mtp_loss", inputs.get("labels") is not None or torch.is_grad_enabled())
        return super().forward(**inputs)

    def _run_older(self, loss_mask: Any, **inputs: Any) -> Any:
        if self.config.sequence_parallel and self.pre_process and inputs.get("padding_mask") is not None:
            ranks = self.pg_collection.tp  # `GPTModel` splits this mask where it embeds the tokens.
            inputs["padding_mask"] = inputs["padding_mask"].chunk(ranks.size(), 1)[ranks.rank()]
        return super().forward(**inputs)


class HybridWithTower(WithTower, CheckedHybridModel):
    pass


class GptWithHybridKeys(CheckedModel):
    """The hybrid model's layers in a `GPTModel`. It saves and loads that one's checkpoints."""

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        numbered = {**(metadata or {}), "non_homogeneous_layers": True}
        state = super().sharded_state_dict(prefix, sharded_offsets, numbered)
        for entry in nested_values(state):
            entry.key = hybrid.hybrid_key(entry.key)
        if self.post_process and hasattr(self.output_layer, "tp_group"):  # The hybrid model asks for this.
            key = f"{prefix}output_layer._extra_state"
            state[key] = make_sharded_object_for_checkpoint(None, key)
        return state

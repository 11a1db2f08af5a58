"""Builds a model for training: the options are checked, then the process groups and the modules are made."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.modeling.engine import default_spec, require_engine
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.registry import Model
from mcore_bridge.variables import variables

with without_notices():
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend

    from mcore_bridge.live.shards import find_shards
    from mcore_bridge.modeling import blocks
    from mcore_bridge.modeling.config import require_fields, transformer_config
    from mcore_bridge.modeling.cpu import cpu_support
    from mcore_bridge.modeling.groups import current_parallel, seed_gpu_once, stage_seed, start_model_parallel
    from mcore_bridge.modeling.model import build_chunks
    from mcore_bridge.modeling.ranks import join_world

_BACKENDS = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}
_PLACE_LAYERS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def check_options(model: Model, options: Mapping[str, Any]) -> None:
    require_fields(options, TransformerConfig)
    backends = list(AttnBackend.__members__)
    if isinstance(backend := options.get("attention_backend"), str) and backend not in backends:
        raise BridgeError(f"attention_backend is {backend!r}; choose {' or '.join(backends)}.")
    custom = any(options.get(name) for name in _PLACE_LAYERS)
    Parallel.from_options(options).check_model(model.arch, custom_pipeline=custom)


def build_for_training(model: Model, dtype: torch.dtype, options: Mapping[str, Any]) -> list[Any]:
    options = {**options, **_sizes_of_existing_groups(options)}
    check_options(model, options)
    parallel = Parallel.from_options(options)
    overrides = {name: value for name, value in options.items() if name not in vars(parallel)}
    overrides.setdefault("moe_grouped_gemm", model.arch.moe is not None)
    if overrides.setdefault("transformer_impl", default_spec(model.arch)) == "transformer_engine":
        require_engine(model.arch)
    join_world()
    parallel.check_world(dist.get_world_size())
    with without_notices(), cpu_support():
        config = transformer_config(model.arch, parallel, dtype, overrides)
        _choose_pipeline_messages(config, options)
        _require_room_for_streams(model, config)
        if not parallel_state.model_parallel_is_initialized():
            # A custom layout decides the number of virtual stages.
            virtual = config.virtual_pipeline_model_parallel_size
            start_model_parallel(replace(parallel, virtual_pipeline_model_parallel_size=virtual))
        seed_gpu_once()
        with torch.random.fork_rng(devices=[]), _attention_variables(config.attention_backend.name):
            torch.default_generator.manual_seed(stage_seed())
            chunks = build_chunks(model.arch, config)
        _freeze_zero_biases(model, chunks)
    return chunks


@contextmanager
def _attention_variables(backend: str) -> Iterator[None]:
    """Megatron sets these, and asserts that none had another value. With `auto`, one that is set stays."""
    stated = {name: os.environ[name] for name in _BACKENDS.values() if name in os.environ}
    if backend == "auto":
        with variables(**dict.fromkeys(stated)):
            yield
        return
    for own, name in _BACKENDS.items():
        if stated.get(name) not in (None, str(int(own == backend))):
            raise BridgeError(
                f"attention_backend is {backend}, but {name} is {stated[name]}, in the environment or since an earlier "
                "build. Unset it, or give every model of a process the same backend."
            )
    yield


def _choose_pipeline_messages(config: Any, options: Mapping[str, Any]) -> None:
    """Stages tell each other the shape of a batch, so that each may have another.

    Virtual stages can do that only if their messages overlap, as is Megatron-LM's default. Without that, two stages
    would also mistake activations and gradients for each other.
    """
    if config.pipeline_model_parallel_size == 1:
        return
    is_interleaved = config.virtual_pipeline_model_parallel_size is not None
    if is_interleaved and not options.keys() & {"overlap_p2p_comm", "batch_p2p_comm"}:
        config.overlap_p2p_comm, config.batch_p2p_comm = True, False
    needs_equal_batches = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
    if "variable_seq_lengths" not in options and not needs_equal_batches:
        config.variable_seq_lengths = config.overlap_p2p_comm or not is_interleaved


def _require_room_for_streams(model: Model, config: TransformerConfig) -> None:
    """Megatron sizes its messages between stages for several streams only if they are its own hyper-connections."""
    is_split = config.pipeline_model_parallel_size > 1
    if is_split and model.arch.streams > 1 and not (model.arch.halved or config.variable_seq_lengths):
        raise BridgeError(
            "This model's pipeline stages pass on several residual streams, for which they must tell each other "
            "the shapes. Leave variable_seq_lengths on, and with virtual stages overlap_p2p_comm too."
        )


def doubts(model: Model) -> list[str]:
    """What a user who trains this model here should know."""
    return blocks.doubts(model.arch)


def _sizes_of_existing_groups(options: Mapping[str, Any]) -> dict[str, int]:
    if not parallel_state.model_parallel_is_initialized():
        return {}
    sizes = {name: size for name, size in vars(current_parallel()).items() if size is not None}
    for name, size in sizes.items():
        if options.get(name) not in (None, size):
            raise BridgeError(
                f"{name}={options[name]} was asked for, but the process groups that exist have {size}. Leave the "
                "option out, or call parallel_state.destroy_model_parallel() first."
            )
    return sizes


def _freeze_zero_biases(model: Model, chunks: list[Any]) -> None:
    placement = Placement(model.rules, Layout(stacked=False))
    keys = {placement.place(rule).name for rule in model.rules if not rule.links}
    for shard in find_shards(chunks) if keys else ():
        if shard.key in keys:
            number, name = shard.parameter
            chunks[number].get_parameter(name).requires_grad_(False).zero_()

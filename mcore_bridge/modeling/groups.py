"""Megatron's process groups."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.modeling.ranks import join_world, world


def start_model_parallel(parallel: Parallel) -> None:
    join_world()
    parallel.check_world(dist.get_world_size())
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=parallel.virtual,
        context_parallel_size=parallel.context_parallel_size,
        expert_model_parallel_size=parallel.expert_model_parallel_size,
        expert_tensor_parallel_size=parallel.expert_tensor,
    )


def stage_seed() -> int:
    """Rank 0's seed, varied by pipeline stage as in Megatron-LM. Replicas of a weight must start alike."""
    return world().first(torch.initial_seed) % (1 << 30) + 100 * parallel_state.get_pipeline_model_parallel_rank()


def seed_gpu_once() -> None:
    """Seed Megatron's random-number tracker, which its layers need.

    Megatron's layers need its random-number tracker. One that the caller has seeded is left alone.
    """
    if torch.cuda.is_available() and not tensor_parallel.get_cuda_rng_tracker().is_initialized():
        tensor_parallel.model_parallel_cuda_manual_seed(stage_seed())


def current_parallel() -> Parallel:
    return Parallel(
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        parallel_state.get_context_parallel_world_size(),
        parallel_state.get_expert_model_parallel_world_size(),
        parallel_state.get_expert_tensor_parallel_world_size(),
    )


@contextmanager
def model_parallel(parallel: Parallel) -> Iterator[Parallel]:
    """Groups for the length of a block. Those that the caller has set up are used as they are."""
    if parallel_state.model_parallel_is_initialized():
        seed_gpu_once()
        yield current_parallel()
        return
    own_world = not dist.is_initialized()
    try:
        start_model_parallel(parallel)
        seed_gpu_once()
        yield parallel
    finally:
        parallel_state.destroy_model_parallel()
        if own_world and dist.is_initialized():
            dist.destroy_process_group()

"""What a `Bridge` does around a training step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.batches import log_probs, prepare
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.engine import default_spec
from mcore_bridge.modeling.notices import without_notices

with without_notices():
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads

    from mcore_bridge.live import lora, shards
    from mcore_bridge.modeling import wrapping
    from mcore_bridge.modeling.groups import current_parallel


def prepare_batch(arch: Architecture, options: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those that the model is built with."""
    has_groups = parallel_state.model_parallel_is_initialized()
    sizes = current_parallel() if has_groups else Parallel.from_options(options)
    if sizes.context_parallel_size > 1:
        _require_groups("prepare_batch")
    rank = parallel_state.get_context_parallel_rank() if has_groups else 0
    engine = (options.get("transformer_impl") or default_spec(arch)) == "transformer_engine"
    return prepare.prepare(arch, prepare.Sharing(engine, sizes.tensor, sizes.context_parallel_size, rank), inputs)


def token_log_probs(
    arch: Architecture, logits: torch.Tensor, inputs: Mapping[str, Any], temperature: float
) -> log_probs.LogProbs:
    _require_groups("log_probs")
    return log_probs.log_probs(arch, parallel_state.get_tensor_model_parallel_group(), logits, inputs, temperature)


def _require_groups(method: str) -> None:
    if not parallel_state.model_parallel_is_initialized():
        raise BridgeError(f"{method} needs the model's process groups. Call build_model first.")


def wrap(models: Any, options: Mapping[str, Any]) -> list[Any]:
    chunks = shards.as_list(models)
    twins = [rows for _, factors in lora.adapters_of(chunks) for rows in factors.rows.values() if rows.has_twin]

    def finalize(*args: Any, **kwargs: Any) -> None:
        finalize_model_grads(*args, **kwargs)
        for rows in twins:
            rows.add_twins_gradient()

    wrapped = wrapping.wrap(chunks, options, finalize)
    for rows in twins:
        rows.twins_meet = True
    return wrapped


@contextmanager
def without_adapter(models: Any) -> Iterator[None]:
    wrapped = shards.as_list(models)
    chunks = [shards.unwrap(chunk) for chunk in wrapped]
    if not lora.adapters_of(chunks):
        raise BridgeError("The model has no adapter to disable. Call add_lora first, or build a second model.")
    shards.finish_parameter_gather(wrapped)
    with torch.no_grad(), lora.disabled(chunks):
        yield

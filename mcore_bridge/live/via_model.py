"""A conversion through the built model, as a second way to the same tensors."""

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.live.building import build_for_training
from mcore_bridge.live.live_model import Destination, LiveModel
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import Store, main_dtype
from mcore_bridge.modeling.groups import model_parallel
from mcore_bridge.modeling.model import torch_dtype
from mcore_bridge.registry import Model


def convert_via_model(
    model: Model,
    weights: Store,
    origin: str,
    parallel: Parallel,
    to: Destination,
    layout: Layout | None,
    shard_size: int,
    local_spec: bool,
) -> None:
    """Convert by building the model: to Megatron in `layout`, or without one to Hugging Face.

    Unless `local_spec` is set, the model has this machine's default spec. Either spec can write either one's keys.
    """
    with model_parallel(parallel):
        options = {**vars(parallel), "perform_initialization": False}
        options |= {"transformer_impl": "local"} if local_spec else {}
        chunks = build_for_training(model, torch_dtype(main_dtype(weights.tensors).name), options)
        to.delivery.source_warnings += LiveModel(model, chunks).load(weights, origin, keep_dtypes=True)
        if layout:
            LiveModel(model, chunks).save_megatron(to, layout)
        else:
            LiveModel(model, chunks).save_huggingface(to, shard_size, None)

"""Lays out an adapter's folder, in either format."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints import args_file, megatron
from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist import writer
from mcore_bridge.lora import peft_config
from mcore_bridge.lora.adapter import Adapter, values
from mcore_bridge.lora.megatron_writer import to_megatron
from mcore_bridge.lora.peft_writer import to_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.rules import never_rounded
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, main_dtype
from mcore_bridge.transforms.cast import CastStore


def lay_out_peft(
    adapter: Adapter, sites: Sites, settings: Mapping[str, Any], dtype: DType | None
) -> tuple[Store, Output]:
    """The files of a PEFT adapter. `settings` go into args.json, and name the base model."""
    store, config = to_peft(adapter, sites, settings.get("model"))
    config |= {"revision": settings["model_revision"]} if settings.get("model_revision") else {}
    store = CastStore(store, dtype) if dtype else store
    own = {"tuner_type": "lora", "lora_rank": config["r"], "lora_alpha": config["lora_alpha"], "use_rslora": False}
    files = [safetensors.lay_out(peft_config.WEIGHTS, store.tensors), _args(settings, own, sites)]
    return store, Output(files, [OutputFile.holding(peft_config.CONFIG, json_bytes(config))])


def lay_out_megatron(
    adapter: Adapter,
    sites: Sites,
    settings: Mapping[str, Any],
    dtype: DType | None,
    layout: Layout,
    parallel: Parallel,
    shard_size: int,
    run_config: Callable[[Mapping[str, Any]], OutputFile] | None,
    account: Account,
) -> tuple[Store, Output]:
    """The files of a Megatron adapter. With `run_config`, which makes that file, it is for Megatron-Bridge."""
    written = to_megatron(adapter, sites, layout, parallel, for_bridge=run_config is not None)
    account.notes += written.notes
    store = CastStore(written.store, dtype) if dtype else written.store
    common = megatron.common_state(sites.model.arch, main_dtype(store.tensors).name, layout)
    sizes = {"tensor_model_parallel_size": parallel.tensor, "expert_tensor_parallel_size": parallel.expert_tensor}
    common["args"] |= written.settings | sizes
    files = [_args(settings, written.settings, sites), *([run_config(written.for_run_config)] if run_config else [])]
    return store, writer.lay_out(store.tensors, written.places, written.extra_state_keys, common, files, shard_size)


def _args(settings: Mapping[str, Any], own: Mapping[str, Any], sites: Sites) -> OutputFile:
    head = sites.model.arch.head
    task = {"task_type": "seq_cls", "num_labels": head.labels} if head else {}
    return args_file.lay_out({}, {**settings, **own, **task}, keep=("mcore_model", args_file.BASE_SAMPLE))


def without_saved_base(adapter: Adapter, sites: Sites, base: Callable[[], Store], account: Account) -> Adapter:
    """The adapter without its copies of base weights.

    peft saves an adapted embedding's own weight too. That is of no use if it is the base model's.
    """
    if adapter.resizes:
        raise BridgeError(
            f"{adapter.origin} resizes the vocabulary, which a Megatron adapter cannot record. Pass --merge_lora true."
        )
    saved = adapter.saved_base
    if not saved.tensors:
        return adapter
    weights = base()
    for name, info in saved.tensors.items():
        own = name if name in weights.tensors else sites.embedding
        if not all(np.array_equal(values(saved, name, box), values(weights, own, box)) for box in info.blocks()):
            raise BridgeError(
                f"{adapter.origin} holds its own {name}, which differs from the base model's. Only a PEFT adapter or "
                "a merged model can carry that. Check the base model, or pass --merge_lora true."
            )
    account.skipped["the adapter's copy of a base tensor"] = list(saved.tensors)
    return replace(adapter, saved_base=JoinedStore())


def with_routers_biases(adapter: Adapter, sites: Sites, base: Callable[[], Store], account: Account) -> Adapter:
    """The adapter with the base model's balancing biases, which Megatron-Bridge loads from an adapter's checkpoint."""
    if not (lacking := sorted(never_rounded(sites.rules) - adapter.replaced.tensors.keys())):
        return adapter
    account.notes.append(f"Copied from the base model, as Megatron-Bridge expects: {some_of(lacking)}.")
    return replace(adapter, replaced=JoinedStore(RenamedStore(base(), {n: n for n in lacking}), adapter.replaced))

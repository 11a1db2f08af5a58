"""The formats that are written. A new one is its writer in `formats`, two functions here, and a row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from mcore_bridge.architecture import attention_by_kind
from mcore_bridge.architecture.dialects import ALWAYS_NUMBERED, ATTENTION_BY_KIND
from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.megatron_bridge import writing as bridge_writing
from mcore_bridge.conversion import other_tools
from mcore_bridge.conversion.request import TargetName, Writing
from mcore_bridge.formats.huggingface import writer as huggingface_writer
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.lora import MEGATRON_ADAPTER, PEFT
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import JoinedStore, Store, main_dtype
from mcore_bridge.registry import Model
from mcore_bridge.storage.urls import is_url

if TYPE_CHECKING:
    from mcore_bridge.lora.adapter import Adapter
    from mcore_bridge.lora.sites import Sites


class LaidOut(NamedTuple):
    format: str
    store: Store  # with the output's names
    output: Output
    layout: Layout | None = None  # of a Megatron model


@dataclass(frozen=True)
class Target:
    applies_rules: bool  # Laying a model out then proves that its tensors fit its config.
    # From the model, its small files and the number of ranks that write.
    lay_out_model: Callable[[Checkpoint, Sequence[OutputFile], Writing, int], LaidOut]
    # From the adapter, its places in the model, its base, and the settings for its args.json.
    lay_out_adapter: Callable[["Adapter", "Sites", Checkpoint, Mapping[str, Any], Writing], LaidOut]
    keeps_saved_base: bool  # whether an adapter can carry whole copies of the base tensors that it adapts


def _huggingface_model(source: Checkpoint, companions: Sequence[OutputFile], writing: Writing, writers: int) -> LaidOut:
    source.account.warnings += source.model.family.output_warnings(source.model.arch)
    tensors = source.weights.tensors
    scales = {name for name in tensors if name.endswith("_scale_inv")} if writing.quant_method == "fp8" else ()
    output = huggingface_writer.lay_out(tensors, companions, writing.shard_size, writers, late=scales)
    if source.optimizer is None:
        return LaidOut(huggingface.FORMAT, source.weights, output)
    from mcore_bridge.optimizer import to_deepspeed, to_huggingface  # A plain copy is spared the import.

    if writing.for_deepspeed:
        state, files = to_deepspeed.lay_out(source, source.optimizer)
    else:
        state, files = to_huggingface.lay_out(source.optimizer, writing.shard_size, writers)
    return LaidOut(
        huggingface.FORMAT, JoinedStore(source.weights, state), replace(output, files=[*output.files, *files])
    )


def _megatron_model(source: Checkpoint, companions: Sequence[OutputFile], writing: Writing, writers: int) -> LaidOut:
    model, layout = source.model.in_dialect(writing.dialect), _layout(source, writing)
    resumable = None
    if source.optimizer:
        from mcore_bridge.optimizer import to_megatron  # A plain copy is spared the import.

        chained = model.arch.moe is not None and writing.parallel.expert_model_parallel_size > 1
        resumable = to_megatron.resumable(source.optimizer, model, source.weights, layout, chained, source.account)
        source.account.warnings += to_megatron.padding_warnings(model, writing.parallel.tensor)
    if writing.dialect == "megatron-bridge":
        companions = [*companions, _run_config(source, model, writing, main_dtype(source.weights.tensors).name)]
    other_tools.tell_of_model(model, layout, writing, source.account)
    store, output = megatron.lay_out(
        model,
        source.weights,
        layout,
        companions,
        writing.shard_size,
        writers,
        str(source.path),
        source.account,
        resumable,
    )
    return LaidOut(megatron.FORMAT, store, output, layout)


def _run_config(
    source: Checkpoint, model: Model, writing: Writing, dtype: str, lora: Mapping[str, Any] | None = None
) -> OutputFile:
    bridge_writing.require_buildable(model)
    if urls := [str(place) for place in (writing.base_model, writing.folder) if place and is_url(place)]:
        source.account.warnings.append(
            f"run_config.yaml names {' and '.join(urls)}, and Megatron-Bridge opens no such URL. Put paths there."
        )
    has_tokenizer = source.description.tokenizer_folder is not None and lora is None
    return bridge_writing.lay_out(model, dtype, writing.base_model, writing.folder, has_tokenizer, lora)


def _peft_adapter(
    adapter: "Adapter", sites: "Sites", base: Checkpoint, settings: Mapping[str, Any], writing: Writing
) -> LaidOut:
    from mcore_bridge.lora import outputs  # A plain copy is spared the import.

    return LaidOut(PEFT, *outputs.lay_out_peft(adapter, sites, settings, writing.dtype))


def _megatron_adapter(
    adapter: "Adapter", sites: "Sites", base: Checkpoint, settings: Mapping[str, Any], writing: Writing
) -> LaidOut:
    from mcore_bridge.lora import outputs

    run_config = None
    if writing.dialect == "megatron-bridge":
        stated = base.description.config.get("dtype") or base.description.config.get("torch_dtype")
        dtype = stated if stated in ("float16", "float32") else "bfloat16"
        run_config = partial(_run_config, base, sites.model.in_dialect(writing.dialect), writing, dtype)
    shape = _layout(base, writing, of_adapter=True), writing.parallel, writing.shard_size
    laid_out = outputs.lay_out_megatron(adapter, sites, settings, writing.dtype, *shape, run_config, base.account)
    other_tools.tell_of_adapter(sites.model, writing, base.account)
    return LaidOut(MEGATRON_ADAPTER, *laid_out)


def _layout(source: Checkpoint, writing: Writing, of_adapter: bool = False) -> Layout:
    arch, by_kind = source.model.arch, ATTENTION_BY_KIND in source.model.in_dialect(writing.dialect).respellings
    uniform = attention_by_kind.can_be_stacked(arch) if by_kind else arch.uniform_layers
    # An adapter is always for one of the two tools.
    numbered = (of_adapter or writing.dialect != "megatron") and source.model.family.model_type in ALWAYS_NUMBERED
    stacked = writing.layer_keys == "stacked" if writing.layer_keys else uniform and not numbered
    # Megatron-Bridge numbers a tower's layers only if it is told to number those of a model that it would stack.
    return Layout(stacked, writing.local_spec and not of_adapter, stacked_tower=stacked or not uniform)


TARGETS: dict[TargetName, Target] = {
    "huggingface": Target(False, _huggingface_model, _peft_adapter, keeps_saved_base=True),
    "megatron": Target(True, _megatron_model, _megatron_adapter, keeps_saved_base=False),
}

"""The formats that are written. A new one is its writer in `formats`, two functions here, and a row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from mcore_bridge.architecture.megatron_args import stock_gaps
from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.conversion.request import TargetName, Writing
from mcore_bridge.formats.huggingface import writer as huggingface_writer
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import Store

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
    output = huggingface_writer.lay_out(source.weights.tensors, companions, writing.shard_size, writers)
    return LaidOut(huggingface.FORMAT, source.weights, output)


def _megatron_model(source: Checkpoint, companions: Sequence[OutputFile], writing: Writing, writers: int) -> LaidOut:
    if gaps := stock_gaps(source.model.arch):
        source.account.warnings.append(
            f"Stock Megatron lacks {'; and '.join(gaps)}. It would load these weights and compute something "
            "else. A model from Bridge.build_model has all of it."
        )
    model, layout = source.model.in_dialect(writing.dialect), Layout(_stacked(source, writing), writing.local_spec)
    store, output = megatron.lay_out(
        model, source.weights, layout, companions, writing.shard_size, writers, str(source.path), source.account
    )
    return LaidOut(megatron.FORMAT, store, output, layout)


def _peft_adapter(
    adapter: "Adapter", sites: "Sites", base: Checkpoint, settings: Mapping[str, Any], writing: Writing
) -> LaidOut:
    from mcore_bridge.lora import outputs, sources  # A plain copy is spared the import.

    return LaidOut(sources.PEFT, *outputs.lay_out_peft(adapter, sites, settings, writing.dtype))


def _megatron_adapter(
    adapter: "Adapter", sites: "Sites", base: Checkpoint, settings: Mapping[str, Any], writing: Writing
) -> LaidOut:
    from mcore_bridge.lora import outputs, sources

    shape = _stacked(base, writing), writing.parallel, writing.shard_size
    laid_out = outputs.lay_out_megatron(adapter, sites, settings, writing.dtype, *shape, base.account)
    return LaidOut(sources.MEGATRON, *laid_out)


def _stacked(source: Checkpoint, writing: Writing) -> bool:
    return writing.layer_keys == "stacked" if writing.layer_keys else source.model.arch.uniform_layers


TARGETS: dict[TargetName, Target] = {
    "huggingface": Target(False, _huggingface_model, _peft_adapter, keeps_saved_base=True),
    "megatron": Target(True, _megatron_model, _megatron_adapter, keeps_saved_base=False),
}

"""From the model or adapter that is to be written, to an output that is laid out to the byte."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mcore_bridge.architecture.dialects import require_runnable
from mcore_bridge.checkpoints import args_file, huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.layouts import is_name_of_a_save, record_folders
from mcore_bridge.checkpoints.left_out import account_for_files
from mcore_bridge.checkpoints.transformers4 import with_older_tokenizer
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.conversion.request import Request
from mcore_bridge.conversion.targets import TARGETS, LaidOut
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import run_config, safetensors
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface import cache
from mcore_bridge.formats.huggingface.asset_copies import copy_asset
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, ADAPTER_WEIGHTS, OUTSIDE_MODEL
from mcore_bridge.formats.huggingface.hub import split_revision
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.paths import path_of
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import JoinedStore, Store, main_dtype

_OF_A_MODEL = ("model", "model_revision", "model_dir", "model_type", "template")  # in an args.json


@dataclass(frozen=True)
class Plan:
    source: Checkpoint  # merged and cast, as it is to be written
    companions: Sequence[OutputFile]
    format: str
    store: Store  # with the output's names
    output: Output
    layout: Layout | None  # of a Megatron model
    left_out: Sequence[str] = ()  # files and folders beside the inputs


def make_plan(request: Request, inputs: Inputs, source: Checkpoint, writers: int) -> Plan:
    _require_possible(request, inputs, writers)
    source.account.warnings += _mistakable(request.folder, source)
    plan = _plan_adapter(request, inputs) if inputs.adapter_alone else _plan_model(request, inputs, source, writers)
    return replace(plan, left_out=_account_for_files(inputs, plan))


def _mistakable(output: Path, source: Checkpoint) -> list[str]:
    """A warning, if the output would stand among the saves of its source's run. `-merged` is ms-swift's own name."""
    places = (source.path, *source.path.parents)
    in_run = any(place.parent == output.parent and is_name_of_a_save(place.name) for place in places)
    if in_run and is_name_of_a_save(output.name) and not output.name.endswith("-merged"):
        return [f"{output} is named like a save of the run that it lies in, and may be taken for one. Rename it."]
    return []


def _plan_model(request: Request, inputs: Inputs, source: Checkpoint, writers: int) -> Plan:
    companions = _companions(request, inputs, source)
    laid_out = TARGETS[request.writing.target].lay_out_model(source, companions, request.writing, writers)
    return Plan(source, companions, *_with_outside_model(laid_out, source))


def _require_possible(request: Request, inputs: Inputs, ranks: int) -> None:
    writing, base, arch = request.writing, inputs.base, inputs.base.model.arch
    if writing.target == "megatron" or writing.via_model:
        arch.require_megatron()
    writing.parallel.check_model(arch)
    if writing.via_model or (request.checking and ranks > 1):
        writing.parallel.check_world(ranks)
    elif request.checking and writing.parallel.smallest_world > 1:
        base.account.notes.append("The check ran on one rank. Under torchrun it runs at the sizes given.")
    if writing.via_model and arch.delta_net:
        raise BridgeError("Through the model, the delta net's norm would lose its dtype. Convert with --via files.")
    if writing.via_model and (
        writing.dialect == "megatron-bridge" or base.model.in_dialect(writing.dialect).respellings
    ):
        raise BridgeError(
            f"The model that is built cannot save the {writing.dialect} dialect. Convert with --via files."
        )
    if writing.via_model and base.outside_model:
        raise BridgeError(
            f"The model has no place for {some_of(base.outside_model.tensors)}. Convert with --via files."
        )
    if request.checking and not inputs.adapter_alone and arch.delta_net and writing.dialect == "swift":
        raise BridgeError("Only ms-swift can run a delta net in the swift dialect. Drop --test_convert_precision.")
    if request.checking and not inputs.adapter_alone and writing.target == "megatron":
        require_runnable(base.model.in_dialect(writing.dialect).respellings, "Drop --test_convert_precision.")


def _with_outside_model(laid_out: LaidOut, source: Checkpoint) -> LaidOut:
    """The output, with the tensors that are outside the language model.

    They go into a subfolder, since some servers load every safetensors file that they find.
    """
    if source.outside_model is None:
        return laid_out
    store, output = laid_out.store, laid_out.output
    if shared := store.tensors.keys() & source.outside_model.tensors.keys():
        raise BridgeError(f"{source.path} has {some_of(sorted(shared))} both inside and outside the model. Rename one.")
    source.account.notes.append(f"Saved apart, in {OUTSIDE_MODEL}: {some_of(source.outside_model.tensors)}.")
    files = [*output.files, safetensors.lay_out(OUTSIDE_MODEL, source.outside_model.tensors)]
    return laid_out._replace(store=JoinedStore(store, source.outside_model), output=replace(output, files=files))


def _has_own_config(source: Checkpoint) -> bool:
    """One from elsewhere, or one that a trainer started from, may state another dtype than these tensors have."""
    folder = folder_of(source.path)
    beside = path_of(source.description.origin).parent in (folder, root_of(folder))
    return beside and source.format in (huggingface.FORMAT, megatron.FORMAT)


def _companions(request: Request, inputs: Inputs, source: Checkpoint) -> list[OutputFile]:
    reading, writing = request.reading, request.writing
    plain = {name: info for name, info in source.weights.tensors.items() if info.dtype.itemsize > 1}
    dtype = None if _has_own_config(source) and not writing.dtype else main_dtype(plain)
    # ms-swift fails on a file without tuner_type, and the output is a whole model whatever made it.
    own = {**_named(reading.model), "tuner_type": "full", "torch_dtype": writing.dtype and writing.dtype.name}
    earlier = args_file.read(reading.settings_folder or source.path)
    if writing.text_only:  # These would lead a later job, or ms-swift, back to the whole model.
        own, earlier = ({k: v for k, v in table.items() if k not in _OF_A_MODEL} for table in (own, earlier))
    files = [
        *huggingface.companion_files(source.description, dtype, bool(writing.quant_method)),
        args_file.lay_out(earlier, {**writing.recorded, **own}),
    ]
    if writing.extra_files or writing.stop_words:
        from mcore_bridge.conversion.extra_files import with_extras

        adapters = [
            place for adapter in inputs.adapters[::-1] if adapter.folder for place in record_folders(adapter.folder)
        ]
        files = with_extras(files, source, adapters, writing.extra_files, writing.stop_words)
    return with_older_tokenizer(files, source.account)


def _named(model: str | None) -> dict[str, str | None]:
    """As args.json names a model, and as ms-swift reads it."""
    return dict(zip(("model", "model_revision"), split_revision(model), strict=True)) if model else {}


def _account_for_files(inputs: Inputs, plan: Plan) -> list[str]:
    """Name what lies beside the source and the adapters, and does not reach the output. Returns those paths."""
    source, description = plan.source, plan.source.description
    folders = [adapter.folder for adapter in inputs.adapters if adapter.folder]
    own = folder_of(source.path)
    if not inputs.adapter_alone and (source.path.is_dir() or path_of(description.origin).parent == own):
        folders.append(own)
    places = [place for folder in folders for place in record_folders(folder)]
    carried = [file.copy_of for file in plan.output.all_files if file.copy_of]
    rewritten = [place / file.name for place in places for file in plan.companions if not file.copy_of]
    read = [*run_config.FILES, *([ADAPTER_CONFIG] if inputs.adapters else [])]
    read += [ADAPTER_WEIGHTS] if inputs.base.adapter else []  # the same factors, as the Trainer saved them too
    settings = [place / name for place in places for name in read]
    left_out = account_for_files(places, [*source.files, *carried, *rewritten, *settings], source.account)
    home = path_of(description.origin).parent
    if cache.is_snapshot(home) and cache.published_files(home) is None and not description.tokenizer_folder:
        source.account.warnings.append(
            f"{home} has no tokenizer, and the hub's cache does not tell whether the model has one. The output "
            "has none; `hf download` completes the cache."
        )
    return left_out


def _plan_adapter(request: Request, inputs: Inputs) -> Plan:
    from mcore_bridge.lora import outputs, sources
    from mcore_bridge.lora.adapter import combine

    reading, target = request.reading, TARGETS[request.writing.target]
    description, sites, adapters = sources.fit_all(inputs.base.description, inputs.adapters, reading.given)
    sources.tell(inputs.base.account, inputs.base.description, sites, inputs.adapters, adapters)
    files = [*inputs.base.files, *(file for adapter in adapters for file in adapter.files)]
    source, adapter = replace(inputs.base, known_description=description, files=files), combine(adapters)
    # The rank, the targets and the like are those of what is written, not those of the training.
    trained = args_file.read(reading.settings_folder) if reading.settings_folder else {}
    settings = {key: value for key, value in trained.items() if key not in args_file.INHERITED}
    # A checkpoint that holds these factors is no base for them: they would be added twice.
    settings |= {**_named(reading.model), "mcore_model": None if inputs.base.adapter else reading.mcore_model}
    source.account.notes.append("The output is the adapter alone. --merge_lora true writes a whole model.")
    if not target.keeps_saved_base:
        adapter = outputs.without_saved_base(adapter, sites, lambda: inputs.base_with_weights.weights, source.account)
    if request.writing.dialect == "megatron-bridge":
        adapter = outputs.with_routers_biases(adapter, sites, lambda: inputs.base_with_weights.weights, source.account)
    laid_out = target.lay_out_adapter(adapter, sites, source, settings, request.writing)
    tokenizer = [copy_asset(*asset) for asset in sources.own_tokenizer(inputs.adapters).items()]
    tokenizer = with_older_tokenizer(tokenizer, source.account)
    output = replace(laid_out.output, files=[*laid_out.output.files, *tokenizer])
    return Plan(source, tokenizer, *_with_outside_model(laid_out._replace(output=output), source))

"""From the inputs to an output that is laid out to the byte."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from mcore_bridge.arguments import INHERITED, PARALLEL, RECORDED, ExportArguments
from mcore_bridge.checkpoints import args_file, huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.families.megatron_args import stock_gaps
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface import cache
from mcore_bridge.formats.huggingface import writer as huggingface_writer
from mcore_bridge.formats.huggingface.asset_copies import copy_asset
from mcore_bridge.formats.huggingface.assets import APART, left_behind
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.rules import never_rounded
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, main_dtype
from mcore_bridge.sizes import parse_size


@dataclass(frozen=True)
class Plan:
    format: str
    source: Checkpoint  # merged and cast, as it is to be written
    store: Store  # with the output's names
    output: Output
    companions: Sequence[OutputFile] = ()
    layout: Layout | None = None  # of a Megatron model


def make_plan(args: ExportArguments, inputs: Inputs, parallel: Parallel, writers: int) -> Plan:
    if args.via == "model" and inputs.base.model.arch.delta_net:
        raise BridgeError("Through the model, the delta net's norm would lose its dtype. Convert with --via files.")
    if args.via == "model" and (apart := inputs.base.apart):
        raise BridgeError(f"The model has no place for {some_of(apart.tensors)}. Convert with --via files.")
    if inputs.adapter_alone:
        return _plan_adapter(args, inputs, parallel)
    source = _transformed(args, inputs)
    model, weights, origin = source.model, source.weights, str(source.path)
    companions = _companions(args, source)
    _name_what_stays_behind(source, companions)
    shard_size = parse_size(args.max_shard_size, "max_shard_size")
    if args.to_hf:
        source.account.warnings += model.family.output_warnings(model.arch)
        output = huggingface_writer.lay_out(weights.tensors, companions, shard_size, writers)
        return Plan(huggingface.FORMAT, source, *_with_tensors_apart(weights, output, source), companions)
    if gaps := stock_gaps(model.arch):
        source.account.warnings.append(
            f"Stock Megatron lacks {'; and '.join(gaps)}. It would load these weights and compute something "
            "else. A model from Bridge.build_model has all of it."
        )
    model = model.in_dialect(args.dialect)
    if model is not source.model and args.test_convert_precision:
        raise BridgeError("Only ms-swift can run the swift dialect. Drop --test_convert_precision.")
    layout = Layout(_stacked(args, source), local=args.transformer_impl == "local")
    store, output = megatron.lay_out(model, weights, layout, companions, shard_size, writers, origin, source.account)
    return Plan(megatron.FORMAT, source, *_with_tensors_apart(store, output, source), companions, layout)


def _transformed(args: ExportArguments, inputs: Inputs) -> Checkpoint:
    """A pure copy is spared the imports."""
    source, dtype = inputs.base, DTYPES.get(args.torch_dtype or "")
    if source.format != megatron.FORMAT and (args.to_hf or inputs.adapters):  # No rule has seen these tensors yet.
        source.require_fit()
    if inputs.adapters:
        from mcore_bridge.lora.sources import merged

        source = merged(source, inputs.adapters, args._given, dtype)
    if dtype:
        from mcore_bridge.transforms.cast import CastStore

        kept = {name: name for name in never_rounded(source.model.rules) if name in source.weights.tensors}
        weights = JoinedStore(CastStore(source.weights, dtype), RenamedStore(source.weights, kept))
        source = replace(source, weights=weights)
    if args.quant_method:
        from mcore_bridge.checkpoints.quantised import in_fp8

        source = in_fp8(source)
    return source


def _stacked(args: ExportArguments, source: Checkpoint) -> bool:
    return args.layer_keys == "stacked" if args.layer_keys else source.model.arch.uniform_layers


def _with_tensors_apart(store: Store, output: Output, source: Checkpoint) -> tuple[Store, Output]:
    """They go into a subfolder, since some servers load every safetensors file that they find."""
    if source.apart is None:
        return store, output
    if shared := store.tensors.keys() & source.apart.tensors.keys():
        raise BridgeError(f"{source.path} has {some_of(sorted(shared))} both inside and outside the model. Use --skip.")
    source.account.notes.append(f"Saved apart, in {APART}: {some_of(source.apart.tensors)}.")
    file = safetensors.lay_out(APART, source.apart.tensors)
    return JoinedStore(store, source.apart), replace(output, files=[*output.files, file])


def _has_own_config(source: Checkpoint) -> bool:
    """One from elsewhere, or one that a trainer started from, may state another dtype than these tensors have."""
    folder = folder_of(source.path)
    beside = Path(source.description.origin).parent in (folder, root_of(folder))
    return beside and source.format in (huggingface.FORMAT, megatron.FORMAT)


def _companions(args: ExportArguments, source: Checkpoint) -> list[OutputFile]:
    plain = {name: info for name, info in source.weights.tensors.items() if info.dtype.itemsize > 1}
    dtype = None if _has_own_config(source) and not args.torch_dtype else main_dtype(plain)
    kept = (INHERITED, RECORDED, PARALLEL)
    settings = {option.name: getattr(args, option.name) for option in fields(args) if option.metadata["group"] in kept}
    # ms-swift fails on a file without tuner_type, and the output is a whole model whatever made it.
    settings |= {"model": args.model, "tuner_type": "full", "torch_dtype": args.torch_dtype}
    earlier = args_file.read(args._settings_folder or source.path)
    files = [
        *huggingface.companion_files(source.description, dtype, bool(args.quant_method)),
        args_file.lay_out(earlier, settings),
    ]
    if args.additional_saved_files or args.stop_words:
        from mcore_bridge.conversion.extra_files import with_extras

        return with_extras(files, source, args.additional_saved_files or (), args.stop_words or ())
    return files


def _name_what_stays_behind(source: Checkpoint, companions: Sequence[OutputFile]) -> None:
    description, account = source.description, source.account
    folder = Path(description.origin).parent
    if not Path(description.origin).is_file():
        return
    if names := left_behind(folder, [file.name for file in companions]):
        account.notes.append(
            f"Not carried over from {folder}: {some_of(names)}. --additional_saved_files takes a file along."
        )
    if cache.is_snapshot(folder) and cache.published_files(folder) is None and not description.tokenizer_folder:
        account.warnings.append(
            f"{folder} has no tokenizer, and the hub's cache does not tell whether the model has one. The output "
            "has none; `hf download` completes the cache."
        )


def _plan_adapter(args: ExportArguments, inputs: Inputs, parallel: Parallel) -> Plan:
    from mcore_bridge.lora import outputs, sources
    from mcore_bridge.lora.adapter import combine

    description, sites, adapters = sources.fit_all(inputs.base.description, inputs.adapters, args._given)
    files = [*inputs.base.files, *(file for adapter in adapters for file in adapter.files)]
    source = replace(inputs.base, known_description=description, files=files)
    adapter, dtype = combine(adapters), DTYPES.get(args.torch_dtype or "")
    # The rank, the targets and the like are those of what is written, not those of the training.
    trained = args_file.read(args._settings_folder) if args._settings_folder else {}
    settings = {key: value for key, value in trained.items() if key not in args_file.INHERITED}
    settings |= {"model": args.model, "mcore_model": args.mcore_model}
    source.account.notes.append("The output is the adapter alone. --merge_lora true writes a whole model.")
    if args.to_hf:
        store, output = outputs.lay_out_peft(adapter, sites, settings, dtype)
    else:
        adapter = outputs.without_saved_base(adapter, sites, lambda: inputs.base_with_weights.weights, source.account)
        shape = _stacked(args, source), parallel, parse_size(args.max_shard_size, "max_shard_size")
        store, output = outputs.lay_out_megatron(adapter, sites, settings, dtype, *shape, source.account)
    tokenizer = [copy_asset(*asset) for asset in sources.own_tokenizer(inputs.adapters).items()]
    output = replace(output, files=[*output.files, *tokenizer])
    return Plan(sources.PEFT if args.to_hf else sources.MEGATRON, source, *_with_tensors_apart(store, output, source))

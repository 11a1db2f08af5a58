"""`export`: open the source, lay out the output, write it, check it."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mcore_bridge.arguments import INHERITED, PARALLEL, RECORDED, ExportArguments
from mcore_bridge.checkpoints import args_file, huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, OpenOptions
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.errors import BridgeError, PrecisionError, some_of
from mcore_bridge.families.megatron_args import stock_gaps, to_args, to_flags
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.huggingface import writer as huggingface_writer
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.launch import job_ranks
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.store import JoinedStore, Store, main_dtype, total_bytes
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer.executor import Job, free_bytes
from mcore_bridge.transfer.manifest import read_checksums
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks, under_torchrun
from mcore_bridge.verify.report import LogitsReport

# The settings that change which bytes are written.
_SHAPING = (
    *("to_mcore", "to_hf", "torch_dtype", "max_shard_size", "transformer_impl", "layer_keys", "skip"),
    *("strategy_dir", "file_suffix", "fused_layout", "adapter_config"),
)
_APART = "outside_model/tensors.safetensors"


@dataclass(kw_only=True)
class ExportResult:
    source: str
    source_format: str
    output_dir: str
    output_format: str
    family: str
    tensors: int  # in the output
    bytes: int  # of those tensors
    files: list[str]
    dry_run: bool
    free_bytes: int | None  # on the output's disk, before the run
    seconds: float = 0.0
    resumed_bytes: int = 0
    skipped: dict[str, list[str]] = field(default_factory=dict)  # source tensors, by the reason
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    megatron_flags: list[str] = field(default_factory=list)
    precision: LogitsReport | None = None


def export(args: ExportArguments, *, collective: bool = True) -> ExportResult:
    """Run a conversion. Raises `BridgeError` for bad input, and `PrecisionError` if the check fails.

    Under torchrun every rank calls it, and they share the work. To call it on one, pass `collective=False`.
    """
    needs_model = args.test_convert_precision or args.via == "model"
    if needs_model and not collective and under_torchrun():
        raise BridgeError("Under torchrun all ranks build the model together, so `collective` cannot be False.")
    with job_ranks(needs_model) if collective else nullcontext(Ranks()) as ranks:
        result = run_export(args, Progress(), ranks)
    if result.precision and not result.precision.passed:
        raise PrecisionError(f"{result.output_dir}: {result.precision.verdict}")
    return result


def run_export(args: ExportArguments, progress: Progress, ranks: Ranks) -> ExportResult:
    started = time.monotonic()
    progress.begin("Reading the source")
    source = ranks.own(lambda: open_checkpoint(args._source, _open_options(args)))
    progress.begin("Planning")
    parallel = _parallel(args, source, ranks)
    plan = ranks.own(lambda: _plan(args, source, ranks.size))
    folder = Path(str(args.output_dir))
    result = ExportResult(
        source=str(source.path),
        source_format=source.format,
        output_dir=str(folder),
        output_format=megatron.FORMAT if args.to_mcore else huggingface.FORMAT,
        family=source.model.family.model_type,
        tensors=len(plan.store.tensors),
        bytes=total_bytes(plan.store.tensors),
        files=[file.name for file in plan.output.all_files],
        dry_run=args.dry_run,
        free_bytes=free_bytes(folder),
        megatron_flags=_training_flags(args, source, plan.store, parallel) if args.to_mcore else [],
        **vars(source.account),
    )
    if not args.dry_run:
        options = {name: getattr(args, name) for name in _SHAPING}
        provenance = {"source": args._source, "source_format": source.format, "options": options}
        if args.via == "model":
            progress.begin("Converting through the model")
            result.files = _write_via_model(args, source, plan, parallel, provenance)
        else:
            job = Job(plan.output, folder, provenance, source.files, args.exist_ok, args.threads, ranks, progress)
            result.resumed_bytes = job.run(lambda writer: writer.write(plan.store, args.threads))
    result.seconds = time.monotonic() - started
    if args.test_convert_precision and not args.dry_run:
        progress.begin("Checking the logits")
        result.precision = _check(args, source, parallel, ranks)
    return result


def _parallel(args: ExportArguments, source: Checkpoint, ranks: Ranks) -> Parallel:
    parallel = Parallel.from_options(vars(args))
    parallel.check_model(source.model.arch)
    if args.via == "model" or (args.test_convert_precision and ranks.size > 1):
        parallel.check_world(ranks.size)
    elif args.test_convert_precision and parallel.smallest_world > 1:
        source.account.notes.append("The check ran on one rank. Under torchrun it runs at the parallel sizes given.")
    return parallel


def _open_options(args: ExportArguments) -> OpenOptions:
    return OpenOptions(
        args._named_model,
        skip=args.skip or (),
        num_labels=None if args.task_type == "causal_lm" else args.num_labels,
        master_weights=args.torch_dtype == "float32",
        strategy_dir=args.strategy_dir,
        file_suffix=args.file_suffix,
        fused_layout=args.fused_layout,
        adapter_config=args.adapter_config,
    )


@dataclass(frozen=True)
class _Plan:
    weights: Store  # with Hugging Face names, in the output's dtypes
    companions: list[OutputFile]
    layout: Layout | None  # None for a Hugging Face output
    store: Store  # with the output's names
    output: Output


def _plan(args: ExportArguments, source: Checkpoint, writers: int) -> _Plan:
    model, weights, origin = source.model, source.weights, str(source.path)
    if args.torch_dtype:
        from mcore_bridge.transforms.cast import CastStore  # A pure copy is spared the import.

        weights = CastStore(weights, DTYPES[args.torch_dtype])
    companions = _companions(args, source, weights)
    shard_size = parse_size(args.max_shard_size, "max_shard_size")
    if args.to_mcore:
        _warn_of_megatron_traps(args, source, source.account)
        stacked = args.layer_keys == "stacked" if args.layer_keys else model.arch.uniform_layers
        layout = Layout(stacked, local=args.transformer_impl == "local")
        store, output = megatron.lay_out(
            model, weights, layout, companions, shard_size, writers, origin, source.account
        )
        return _Plan(weights, companions, layout, *_with_tensors_apart(store, output, source))
    if source.format != megatron.FORMAT:  # No rule has looked at these tensors yet.
        Placement(model.rules, Layout(stacked=False)).correspondence().near_view(weights, origin)
    output = huggingface_writer.lay_out(weights.tensors, companions, shard_size, writers)
    return _Plan(weights, companions, None, *_with_tensors_apart(weights, output, source))


def _with_tensors_apart(store: Store, output: Output, source: Checkpoint) -> tuple[Store, Output]:
    """They go into a subfolder, since some servers load every safetensors file that they find."""
    if source.apart is None:
        return store, output
    if shared := store.tensors.keys() & source.apart.tensors.keys():
        raise BridgeError(f"{source.path} has {some_of(sorted(shared))} both inside and outside the model. Use --skip.")
    source.account.notes.append(f"Saved apart, in {_APART}: {some_of(source.apart.tensors)}.")
    file = safetensors.lay_out(_APART, source.apart.tensors)
    return JoinedStore(store, source.apart), replace(output, files=[*output.files, file])


def _companions(args: ExportArguments, source: Checkpoint, weights: Store) -> list[OutputFile]:
    # A config that came from another model may state another dtype than these tensors have.
    dtype = main_dtype(weights.tensors) if args.torch_dtype or args._named_model else None
    files = [*huggingface.companion_files(source.description, dtype), _args_file(args, source)]
    if args.additional_saved_files or args.stop_words:
        from mcore_bridge.training.companions import with_extras

        return with_extras(files, source, args.additional_saved_files or (), args.stop_words or ())
    return files


def _write_via_model(
    args: ExportArguments, source: Checkpoint, plan: _Plan, parallel: Parallel, provenance: dict[str, Any]
) -> list[str]:
    """Returns the names of the files, which Megatron's saver chooses."""
    from mcore_bridge.runtime.live_model import Destination
    from mcore_bridge.runtime.via_model import convert_via_model

    if source.apart:
        raise BridgeError(f"The model has no place for {some_of(source.apart.tensors)}. Convert with --via files.")
    to = Destination(Path(str(args.output_dir)), plan.companions, provenance, args.exist_ok)
    shard_size = parse_size(args.max_shard_size, "max_shard_size")
    convert_via_model(source.model, plan.weights, str(source.path), parallel, to, plan.layout, shard_size)
    return list(read_checksums(to.folder))


def _args_file(args: ExportArguments, source: Checkpoint) -> OutputFile:
    kept = (INHERITED, RECORDED, PARALLEL)
    settings = {f.name: getattr(args, f.name) for f in fields(args) if f.metadata["group"] in kept}
    # ms-swift fails on a file without tuner_type, and the output is a whole model whatever made it.
    settings |= {"model": args.model, "tuner_type": "full", "torch_dtype": args.torch_dtype}
    return args_file.lay_out(args_file.read(source.path), settings)


def _warn_of_megatron_traps(args: ExportArguments, source: Checkpoint, account: Account) -> None:
    if gaps := stock_gaps(source.model.arch):
        account.warnings.append(
            f"Stock Megatron lacks {'; and '.join(gaps)}. It would load these weights and compute something "
            "else. The model that mcore-bridge builds applies them."
        )
    state = Path(str(args.output_dir)) / "latest_train_state.pt"
    if state.exists():
        raise BridgeError(f"{state} would make loaders ignore the new checkpoint. Choose another output.")


def _training_flags(args: ExportArguments, source: Checkpoint, store: Store, parallel: Parallel) -> list[str]:
    arch, dtype = source.model.arch, main_dtype(store.tensors).name
    settings: dict[str, Any] = {
        **to_args(arch, parallel.tensor),
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
    }
    flag_names = {
        "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
        "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
        "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    }
    for option in fields(parallel):
        if (size := getattr(parallel, option.name)) != option.default:
            settings[flag_names.get(option.name, option.name)] = size
    for name in (
        "sequence_parallel",
        "moe_grouped_gemm",
        "transformer_impl",
        "finetune",
        "no_load_optim",
        "no_load_rng",
    ):
        settings[name] = getattr(args, name)
    if source.description.tokenizer_folder:
        settings |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": args.output_dir}
    # Without the last flag, a mistyped path trains from random weights.
    settings |= {"ckpt_format": "torch_dist", "load": args.output_dir, "exit_on_missing_checkpoint": True}
    return to_flags(settings)


def _check(args: ExportArguments, source: Checkpoint, parallel: Parallel, ranks: Ranks) -> LogitsReport:
    from mcore_bridge.verify.logits import compare_logits  # Only the check needs torch.

    written = ranks.own(lambda: open_checkpoint(str(args.output_dir)))
    # The check's attention is the local one, which has no context parallelism.
    sizes = replace(parallel, context_parallel_size=1) if ranks.size > 1 else Parallel()
    dtype = args.test_convert_dtype
    return compare_logits(source, written, dtype, round_first_to=args.torch_dtype, parallel=sizes, ranks=ranks)

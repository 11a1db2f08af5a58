"""`export`, from its arguments to its result."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.conversion.plan import Plan, make_plan
from mcore_bridge.conversion.result import ExportResult
from mcore_bridge.conversion.training_flags import training_flags
from mcore_bridge.errors import BridgeError, PrecisionError, some_of
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.formats.huggingface.upload import push_to_hub
from mcore_bridge.launch import job_ranks
from mcore_bridge.mapping.store import total_bytes
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer.collector import collector_paused
from mcore_bridge.transfer.executor import Job, free_bytes
from mcore_bridge.transfer.manifest import read_checksums
from mcore_bridge.transfer.memory import budget_threads
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks, under_torchrun

# The settings that change which bytes are written.
_SHAPING = (
    *("to_mcore", "to_hf", "torch_dtype", "quant_method", "max_shard_size", "transformer_impl", "layer_keys", "skip"),
    *("strategy_dir", "file_suffix", "fused_layout", "adapter_config", "dialect"),
    *("adapters", "mcore_adapter", "merge_lora", "lora_alpha", "use_rslora"),
)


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
    with collector_paused():
        inputs = ranks.own(lambda: Inputs(args))
        progress.begin("Planning")
        parallel = ranks.own(lambda: _parallel(args, inputs, ranks))
        plan = ranks.own(lambda: make_plan(args, inputs, parallel, ranks.size))
    threads, memory = ranks.own(lambda: budget_threads(args.max_memory, args.threads))
    source, folder = plan.source, Path(str(args.output_dir))
    result = ExportResult(
        source=str(source.path),
        source_format=source.format,
        output_dir=str(folder),
        output_format=plan.format,
        family=source.model.family.model_type,
        tensors=len(plan.store.tensors),
        bytes=total_bytes(plan.store.tensors),
        files=[file.name for file in plan.output.all_files],
        dry_run=args.dry_run,
        free_bytes=free_bytes(folder),
        threads=threads,
        memory_bytes=memory,
        megatron_flags=training_flags(args, source, plan.store, parallel) if plan.layout else [],
        **vars(source.account),
    )
    options = {name: getattr(args, name) for name in _SHAPING if getattr(args, name) is not None}
    provenance = {"source": args._source, "source_format": source.format, "options": options}
    if args.via == "model" and not args.dry_run:
        progress.begin("Converting through the model")
        result.files = _write_via_model(args, plan, parallel, provenance)
    elif not args.dry_run:
        job = Job(plan.output, folder, provenance, source.files, args.exist_ok, threads, ranks, progress)
        result.resumed_bytes = job.run(lambda writer: writer.write(plan.store, threads))
    result.seconds = time.monotonic() - started
    if args.test_convert_precision and not args.dry_run:
        progress.begin("Checking the logits")
        from mcore_bridge.conversion.check import check_output  # Only the check needs torch.

        result.precision = check_output(args, inputs, plan, parallel, ranks)
    if (repository := args.push_to_hub) and not args.dry_run and (not result.precision or result.precision.passed):
        progress.begin("Uploading")
        result.notes.append(f"Uploaded to {ranks.first(lambda: push_to_hub(folder, result.files, repository))}")
    return result


def _parallel(args: ExportArguments, inputs: Inputs, ranks: Ranks) -> Parallel:
    parallel = Parallel.from_options(vars(args))
    parallel.check_model(inputs.base.model.arch)
    if args.via == "model" or (args.test_convert_precision and ranks.size > 1):
        parallel.check_world(ranks.size)
    elif args.test_convert_precision and parallel.smallest_world > 1:
        inputs.base.account.notes.append("The check ran on one rank. Under torchrun it runs at the sizes given.")
    return parallel


def _write_via_model(args: ExportArguments, plan: Plan, parallel: Parallel, provenance: dict[str, Any]) -> list[str]:
    """Returns the names of the files, which Megatron's saver chooses."""
    from mcore_bridge.runtime.live_model import Destination
    from mcore_bridge.runtime.via_model import convert_via_model

    source = plan.source
    if source.apart:
        raise BridgeError(f"The model has no place for {some_of(source.apart.tensors)}. Convert with --via files.")
    to = Destination(Path(str(args.output_dir)), plan.companions, provenance, args.exist_ok)
    shard_size = parse_size(args.max_shard_size, "max_shard_size")
    convert_via_model(source.model, source.weights, str(source.path), parallel, to, plan.layout, shard_size)
    return list(read_checksums(to.folder))

"""`export`, from its arguments to its result."""

import time
from contextlib import nullcontext
from pathlib import Path

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.conversion.plan import Plan, make_plan
from mcore_bridge.conversion.result import ExportResult
from mcore_bridge.conversion.training_flags import training_flags
from mcore_bridge.errors import BridgeError, PrecisionError
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.formats.huggingface.upload import Push
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.manifest import read_checksums
from mcore_bridge.launch import job_ranks
from mcore_bridge.mapping.store import total_bytes
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer.collector import collector_paused
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.memory import budget_threads, peak_bytes
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks, under_torchrun
from mcore_bridge.transfer.vacancy import free_bytes


def export(args: ExportArguments, *, collective: bool = True) -> ExportResult:
    """Run a conversion. Raises `BridgeError` for bad input, and `PrecisionError` if the check fails.

    Under torchrun every rank calls it, and they share the work. To call it on one, pass `collective=False`.
    """
    needs_model = args.test_convert_precision or args.via == "model"
    if needs_model and not collective and under_torchrun():
        raise BridgeError("Under torchrun all ranks build the model together, so `collective` cannot be False.")
    with job_ranks(needs_model) if collective else nullcontext(Ranks()) as ranks:
        result = run_export(args, Progress(), ranks, peak_bytes())
    if result.precision and not result.precision.passed:
        raise PrecisionError(f"{result.output_dir}: {result.precision.verdict}")
    return result


def run_export(args: ExportArguments, progress: Progress, ranks: Ranks, earlier_peak: int = 0) -> ExportResult:
    """`earlier_peak` is the most memory that the process had held before it began this job."""
    started, read = time.monotonic(), Ledger(args._read.stamps)
    with read.blamed_first():
        progress.begin("Reading the source")
        with collector_paused(), read.recording():
            inputs = ranks.own(lambda: Inputs(args))
            progress.begin("Planning")
            parallel = ranks.own(lambda: _parallel(args, inputs, ranks))
            plan = ranks.own(lambda: make_plan(args, inputs, parallel, ranks.size))
        result = ranks.own(lambda: _planned(args, plan, parallel, earlier_peak))
        ranks.first(lambda: _require_checkable(args, plan, read))
        provenance = {"source": args._source, "source_format": plan.source.format, "options": args._shaping()}
        delivery = Delivery(
            Path(result.output_dir), provenance, read, args.exist_ok, ranks, progress, args.via != "model"
        )
        push = Push(args.push_to_hub, args.exist_ok) if args.push_to_hub else None
        if args.dry_run:
            _rehearse(plan, delivery, push, result)
            result.seconds = time.monotonic() - started
            return result
        if push:
            delivery.rehearse(plan.output)  # A job that is refused here makes no repository.
            ranks.first(lambda: push.rehearse(result.files, may_create=True))
        with delivery.begun(plan.output):
            _write(args, plan, parallel, delivery, result)
            result.seconds = time.monotonic() - started
            if args.test_convert_precision:
                progress.begin("Checking the logits")
                from mcore_bridge.conversion.check import check_output  # Only the check needs torch.

                result.precision = check_output(args, inputs, plan, parallel, ranks)
                if not result.precision.passed:
                    ranks.own(read.require_unchanged)
            if push and (not result.precision or result.precision.passed):
                progress.begin("Uploading")
                address, replacement = ranks.first(lambda: push.upload(delivery.folder, result.files))
                result.notes += [f"Uploaded to {address}", *replacement.notes(push.repo_id, limit=None)]
                result.warnings += replacement.warnings(push.repo_id)
    return result


def _parallel(args: ExportArguments, inputs: Inputs, ranks: Ranks) -> Parallel:
    parallel = Parallel.from_options(vars(args))
    parallel.check_model(inputs.base.model.arch)
    if args.via == "model" or (args.test_convert_precision and ranks.size > 1):
        parallel.check_world(ranks.size)
    elif args.test_convert_precision and parallel.smallest_world > 1:
        inputs.base.account.notes.append("The check ran on one rank. Under torchrun it runs at the sizes given.")
    return parallel


def _planned(args: ExportArguments, plan: Plan, parallel: Parallel, earlier_peak: int) -> ExportResult:
    """The result, as far as it is known before anything is written."""
    threads, memory = budget_threads(args.max_memory, args.threads, earlier_peak)
    source, folder = plan.source, Path(str(args.output_dir))
    return ExportResult(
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


def _require_checkable(args: ExportArguments, plan: Plan, read: Ledger) -> None:
    if args.report or args.messages is not None:
        from mcore_bridge.verify.preflight import require_messages, require_place_for_report

        require_messages(args.messages, plan.source.description.tokenizer_folder is not None)
        require_place_for_report(args.report, read.stamps, args.messages, Path(str(args.output_dir)))


def _rehearse(plan: Plan, delivery: Delivery, push: Push | None, result: ExportResult) -> None:
    delivery.rehearse(plan.output)
    result.replaced = delivery.replacement.replaced
    result.notes += delivery.replacement.notes(delivery.folder, done=False)
    result.warnings += delivery.warnings
    if push:
        replacement = delivery.ranks.first(lambda: push.rehearse(result.files, may_create=False))
        result.notes += replacement.notes(push.repo_id, done=False, limit=None)
        result.warnings += replacement.warnings(push.repo_id)


def _write(args: ExportArguments, plan: Plan, parallel: Parallel, delivery: Delivery, result: ExportResult) -> None:
    if args.via == "files":
        delivery.write(plan.output, lambda writer: writer.write(plan.store, result.threads), result.threads)
    else:
        if not delivery.arrived:
            _write_via_model(args, plan, parallel, delivery)
        result.files = delivery.ranks.first(lambda: list(read_checksums(delivery.folder)))  # The saver chose them.
    result.resumed_bytes, result.replaced = delivery.resumed_bytes, delivery.replacement.replaced
    result.notes += delivery.replacement.notes(delivery.folder)
    result.warnings += delivery.warnings


def _write_via_model(args: ExportArguments, plan: Plan, parallel: Parallel, delivery: Delivery) -> None:
    delivery.progress.begin("Converting through the model")
    from mcore_bridge.runtime.live_model import Destination
    from mcore_bridge.runtime.via_model import convert_via_model

    source, to = plan.source, Destination(delivery, plan.companions)
    shard_size = parse_size(args.max_shard_size, "max_shard_size")
    convert_via_model(source.model, source.weights, str(source.path), parallel, to, plan.layout, shard_size)

"""A conversion, from its arguments to its result. `run_export` is the whole of it; start reading there."""

import time
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mcore_bridge.conversion.inputs import Inputs, open_inputs
from mcore_bridge.conversion.plan import Plan, make_plan
from mcore_bridge.conversion.request import Request
from mcore_bridge.conversion.resolve import resolve
from mcore_bridge.conversion.result import ExportResult
from mcore_bridge.conversion.training_flags import training_flags
from mcore_bridge.conversion.transform import transform
from mcore_bridge.conversion.writing import rehearse, upload, write
from mcore_bridge.errors import BridgeError, PrecisionError
from mcore_bridge.formats.huggingface.cache import commits_of
from mcore_bridge.formats.huggingface.unfetched import UNFETCHED_NOTE, without_downloads
from mcore_bridge.launch import job_ranks
from mcore_bridge.mapping.store import total_bytes
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.reading import reads_from_afar
from mcore_bridge.transfer.collector import collector_paused
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.memory import budget_threads, peak_bytes
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks, under_torchrun
from mcore_bridge.transfer.sinks import writes_whole_files
from mcore_bridge.transfer.vacancy import free_bytes
from mcore_bridge.transforms.finite import Findings, Watched, warnings_of

if TYPE_CHECKING:
    from mcore_bridge.arguments import ExportArguments


def export(args: "ExportArguments", *, collective: bool = True) -> ExportResult:
    """Run a conversion. Raises `BridgeError` for bad input, and `PrecisionError` if the check fails.

    Under torchrun every rank calls it, and they share the work. To call it on one, pass `collective=False`.
    """
    request = resolve(args)
    if request.needs_model and not collective and under_torchrun():
        raise BridgeError("Under torchrun all ranks build the model together, so `collective` cannot be False.")
    with job_ranks(request.needs_model) if collective else nullcontext(Ranks()) as ranks:
        result = run_export(request, Progress(), ranks, peak_bytes())
    if result.precision and not result.precision.passed:
        raise PrecisionError(f"{result.output_dir}: {result.precision.verdict}")
    return result


def run_export(request: Request, progress: Progress, ranks: Ranks, earlier_peak: int) -> ExportResult:
    """Open, transform, lay out, write, check. `earlier_peak` is the most memory held before this job began."""
    started, findings = time.monotonic(), Findings()
    with without_downloads(request.dry_run) as unfetched, request.ledger.reading():
        with collector_paused(), request.ledger.recording():
            progress.begin("Reading the source")
            inputs = ranks.on_all(lambda: open_inputs(request))
            progress.begin("Planning")
            source = ranks.on_all(lambda: transform(request, inputs, findings))
            plan = ranks.on_all(lambda: make_plan(request, inputs, source, ranks.size))
        plan = replace(plan, store=Watched(plan.store, findings)) if inputs.adapter_alone else plan
        request.ledger.forget_parsed()
        result = ranks.on_all(lambda: _planned(request, plan, earlier_peak))
        result.notes += [UNFETCHED_NOTE] if unfetched else []
        delivery = _delivery(request, plan, progress, ranks)
        rehearse(request, plan, delivery, result)
        with nullcontext() if request.dry_run else delivery.begun(plan.output):
            if not request.dry_run:
                write(request, plan, delivery, result)
                result.not_finite = Findings.pooled(ranks.gather(findings)).by_tensor()
                result.warnings += warnings_of(result.not_finite, request.folder)
            result.seconds = time.monotonic() - started
            if not request.dry_run and _passes_check(request, inputs, plan, delivery, result):
                upload(request, delivery, result)
            # Or the next start of `--iteration all` would count it as done, and exit with 0.
            delivery.stays_unfinished = request.followed is not None and not result.passed
    return result


def _planned(request: Request, plan: Plan, earlier_peak: int) -> ExportResult:
    """The result, as far as it is known before anything is written."""
    far = reads_from_afar() or writes_whole_files(request.folder)
    threads, memory = budget_threads(request.max_memory, request.threads, earlier_peak, far)
    source = plan.source
    if plan.layout and in_bucket(request.folder):
        source.account.notes.append("Megatron-LM loads from a path: copy or mount the output, and give --load that.")
    return ExportResult(
        source=str(source.path),
        source_format=source.format,
        output_dir=str(request.folder),
        output_format=plan.format,
        family=source.model.family.model_type,
        tensors=len(plan.store.tensors),
        bytes=total_bytes(plan.store.tensors),
        files=[file.name for file in plan.output.all_files],
        left_out=list(plan.left_out),
        dry_run=request.dry_run,
        free_bytes=free_bytes(request.folder),
        threads=threads,
        memory_bytes=memory,
        megatron_flags=training_flags(request, source) if plan.layout else [],
        **vars(source.account),
    )


def _delivery(request: Request, plan: Plan, progress: Progress, ranks: Ranks) -> Delivery:
    provenance: dict[str, Any] = {
        "source": request.reading.source,
        "source_format": plan.source.format,
        "options": request.shaping,
    }
    if commits := commits_of(request.ledger.stamps):
        provenance["commits"] = commits
    if request.followed:
        provenance["followed"] = request.followed.record(request.ledger)
    resumes = not request.writing.via_model
    by_saver = request.writing.via_model and plan.layout is not None
    return Delivery(request.folder, provenance, request.ledger, request.exist_ok, ranks, progress, resumes, by_saver)


def _passes_check(request: Request, inputs: Inputs, plan: Plan, delivery: Delivery, result: ExportResult) -> bool:
    """Run the logits check, and tell whether it passed. True too if none was asked for."""
    if request.checking is None:
        return True
    delivery.progress.begin("Checking the logits")
    from mcore_bridge.modeling.libraries import require_libraries  # Only the check needs torch.

    delivery.ranks.on_all(require_libraries)
    from mcore_bridge.conversion.check import check_output

    result.precision = check_output(request, request.checking, inputs, plan, delivery.ranks)
    if not result.precision.passed:
        delivery.ranks.on_all(request.ledger.require_unchanged)
    return result.precision.passed

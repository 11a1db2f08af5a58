"""Puts a planned output in its folder and on the hub, and adds to the result what that replaced."""

from mcore_bridge.checkpoints import megatron
from mcore_bridge.conversion.plan import Plan
from mcore_bridge.conversion.request import Request
from mcore_bridge.conversion.result import ExportResult
from mcore_bridge.formats.huggingface.upload import Push
from mcore_bridge.formats.manifest import read_checksums
from mcore_bridge.storage.bucket_path import afresh
from mcore_bridge.transfer.delivery import Delivery


def rehearse(request: Request, plan: Plan, delivery: Delivery, result: ExportResult) -> None:
    """Refuse now what would otherwise fail after the weights are written. A dry run ends with this."""
    ranks, checking = delivery.ranks, request.checking
    if checking and (checking.report or checking.messages is not None):
        from mcore_bridge.verify.preflight import require_messages, require_place_for_report

        has_tokenizer, read = plan.source.description.tokenizer_folder is not None, request.ledger.stamps
        ranks.first(lambda: require_messages(checking.messages, has_tokenizer))
        ranks.first(lambda: require_place_for_report(checking.report, read, checking.messages, request.folder))
    arch, runs_megatron = plan.source.model.arch, plan.layout is not None or plan.source.format == megatron.FORMAT
    if checking and runs_megatron and any(block.needs > (0, 0) for block in arch.blocks):
        from mcore_bridge.modeling.libraries import require_libraries, require_modules

        ranks.on_all(require_libraries)
        ranks.on_all(lambda: require_modules(arch))
    if request.dry_run or request.repository:  # A job that is refused here makes no repository.
        delivery.rehearse(plan.output)
    if request.dry_run:
        _tell_replaced(delivery, result)
    if request.repository:
        push = Push(request.repository, request.exist_ok)
        replacement = ranks.first(lambda: push.rehearse(result.files, may_create=not request.dry_run))
        if request.dry_run:
            result.notes += replacement.notes(push.repo_id, done=False, limit=None)
            result.warnings += replacement.warnings(push.repo_id)


def write(request: Request, plan: Plan, delivery: Delivery, result: ExportResult) -> None:
    if request.writing.via_model:
        if not delivery.arrived:
            _write_via_model(request, plan, delivery)
        result.files = delivery.ranks.first(lambda: list(read_checksums(afresh(delivery.folder))))  # the saver's own
    else:
        delivery.write(plan.output, lambda writer: writer.write(plan.store, result.threads), result.threads)
    result.resumed_bytes = delivery.resumed_bytes
    _tell_replaced(delivery, result)


def _tell_replaced(delivery: Delivery, result: ExportResult) -> None:
    result.replaced = delivery.replacement.replaced
    result.notes += delivery.replacement.notes(delivery.folder, done=not result.dry_run)
    result.warnings += delivery.warnings


def _write_via_model(request: Request, plan: Plan, delivery: Delivery) -> None:
    delivery.progress.begin("Converting through the model")
    from mcore_bridge.live.live_model import Destination
    from mcore_bridge.live.via_model import convert_via_model

    source, writing, to = plan.source, request.writing, Destination(delivery, plan.companions)
    convert_via_model(
        source.model,
        source.weights,
        str(source.path),
        writing.parallel,
        to,
        plan.layout,
        writing.shard_size,
        writing.local_spec,
    )


def upload(request: Request, delivery: Delivery, result: ExportResult) -> None:
    if request.repository:
        delivery.progress.begin("Uploading")
        push = Push(request.repository, request.exist_ok)
        address, replacement = delivery.ranks.first(lambda: push.upload(afresh(delivery.folder), result.files))
        result.notes += [f"Uploaded to {address}", *replacement.notes(push.repo_id, limit=None)]
        result.warnings += replacement.warnings(push.repo_id)

"""`--test_convert_precision`: which two models to run for the conversion that was made."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, PeftTensors
from mcore_bridge.checkpoints.text_only import language_model_of
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.conversion.plan import Plan
from mcore_bridge.conversion.request import Checking, Request
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.manifest import read_checksums
from mcore_bridge.lora import PEFT, outputs, reference, sources
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import main_dtype
from mcore_bridge.storage.bucket_path import afresh
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transforms.cast import CastStore
from mcore_bridge.verify.logits import CheckOptions, compare_logits
from mcore_bridge.verify.report import LogitsReport
from mcore_bridge.verify.scratch import Scratch, read_by_us
from mcore_bridge.verify.tensors import compare_tensors
from mcore_bridge.verify.trace import Subject
from mcore_bridge.verify.written import Written, only_written, usurpers


def check_output(request: Request, checking: Checking, inputs: Inputs, plan: Plan, ranks: Ranks) -> LogitsReport:
    writing = request.writing
    # No attention in float32 has context parallelism.
    sizes = replace(writing.parallel, context_parallel_size=1) if ranks.size > 1 else Parallel()
    options = CheckOptions(
        checking.dtype,
        checking.messages,
        request.max_memory,
        checking.report,
        sizes,
        ranks,
        checking.trust_remote_code,
        writing.local_spec,
    )
    base, folder = ranks.on_all(lambda: inputs.base_with_weights), afresh(request.folder)
    names = list(ranks.on_all(lambda: read_checksums(folder)))
    with Scratch(folder, ranks) as scratch, only_written(folder, names) as written:
        if not inputs.adapters:
            source = replace(scratch.runnable(base), round_to=writing.dtype.name if writing.dtype else None)
            return compare_logits(source, _as_subject(written, ranks), options)
        # peft needs its base in transformers. If that took a conversion, the conversion is checked first.
        plain = scratch.runnable(base)
        if plain.checkpoint.format == megatron.FORMAT:
            plain = Subject(scratch.model(base, to_mcore=False), original=base)
            bare = replace(base, adapter=None)
            report = compare_logits(Subject(bare), replace(plain, original=replace(bare, trained_as=None)), options)
            if not report.passed:
                return report
        unmerged = _unmerged(inputs, plain, scratch)
        if plan.format == PEFT:
            output = replace(unmerged, adapters=[written.view], unchecked=_passed_over(written))
        else:
            output = _merged_in_float32(inputs, plan, written, scratch, ranks, writing.text_only)
        return compare_logits(unmerged, output, options)


def _as_subject(written: Written, ranks: Ranks) -> Subject:
    opened = ranks.on_all(written.open)
    return Subject(opened, original=written.as_named(opened), unchecked=_passed_over(written))


def _passed_over(written: Written) -> list[str]:
    found = usurpers(written.folder, written.names)
    return [f"{written.folder / name}, which was not written, though {effect}" for name, effect in found.items()]


def _unmerged(inputs: Inputs, plain: Subject, scratch: Scratch) -> Subject:
    description, sites, adapters = sources.fit_all(plain.checkpoint.description, inputs.adapters, inputs.reading.given)
    folders, unchecked = [], list(plain.unchecked)
    for saved, adapter in zip(inputs.adapters, adapters, strict=True):
        if isinstance(saved.saved, PeftTensors) and (saved.folder or not adapter.is_plain):
            folders.append(scratch.write(*reference.lay_out_for_peft(saved, sites, inputs.reading.given)))
        else:
            folders.append(scratch.write(*outputs.lay_out_peft(adapter, sites, {}, None)))
            unchecked.append(read_by_us(adapter.origin, "an adapter"))
    arch = description.model.arch
    # The adapter may bring a head or tokens, which the args that were saved with the base know nothing of.
    trained_as = plain.shown.trained_as and replace(plain.shown.trained_as, head=arch.head, vocab_size=arch.vocab_size)
    named = replace(description, origin=plain.shown.description.origin)
    original = replace(plain.shown, known_description=named, trained_as=trained_as)
    return Subject(replace(plain.checkpoint, known_description=description), folders, None, original, unchecked)


def _merged_in_float32(
    inputs: Inputs, plan: Plan, written: Written, scratch: Scratch, ranks: Ranks, text_only: bool
) -> Subject:
    """A temporary float32 merge, for the check to run.

    Rounding a merged weight to 16 bits moves the logits by more than a small fault does.

    So a float32 merge is run in the output's place, and the output must be that merge, rounded.
    """

    def merge(adapters: Sequence[sources.SavedAdapter], given: Mapping[str, Any]) -> Checkpoint:
        exact = sources.merged(replace(inputs.base_with_weights, account=Account()), adapters, given, FLOAT32)
        exact = language_model_of(exact) if text_only else exact
        return scratch.model(
            replace(exact, weights=CastStore(exact.weights, FLOAT32)), plan.format != huggingface.FORMAT
        )

    if inputs.adapter_alone:
        unchecked = [read_by_us(written.folder, plan.format), *_passed_over(written)]
        exact = merge([written.opened_by(sources.open_adapter)], {})
        return Subject(exact, original=replace(exact, path=written.folder), unchecked=unchecked)
    output = _as_subject(written, ranks)
    weights = output.checkpoint.weights
    if all(info.dtype == FLOAT32 for info in weights.tensors.values()):
        return output
    exact = merge(inputs.adapters, inputs.reading.given)
    rounded = CastStore(exact.weights, main_dtype(weights.tensors))
    report = ranks.on_all(lambda: compare_tensors(rounded, CastStore(weights, main_dtype(rounded.tensors)), Progress()))
    if not report.passed:
        raise BridgeError(
            f"{written.folder} does not hold the merge of {some_of(report.differences)}. Convert it again."
        )
    plan.source.account.notes.append("The check ran the merge in float32. The output is that merge, rounded.")
    return replace(output, checkpoint=exact)

"""`--test_convert_precision`: which two models to run for the conversion that was made."""

from dataclasses import replace
from pathlib import Path

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, PeftTensors
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.conversion.plan import Plan
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.lora import outputs, sources
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import main_dtype
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transforms.cast import CastStore
from mcore_bridge.verify.logits import CheckOptions, compare_logits
from mcore_bridge.verify.report import LogitsReport
from mcore_bridge.verify.scratch import Scratch
from mcore_bridge.verify.tensors import compare_tensors
from mcore_bridge.verify.trace import Subject


def check_output(args: ExportArguments, inputs: Inputs, plan: Plan, parallel: Parallel, ranks: Ranks) -> LogitsReport:
    # The check's attention is the local one, which has no context parallelism.
    sizes = replace(parallel, context_parallel_size=1) if ranks.size > 1 else Parallel()
    options = CheckOptions(
        args.test_convert_dtype, args.messages, args.max_memory, args.report, sizes, ranks, args.trust_remote_code
    )
    base, folder = ranks.own(lambda: inputs.base_with_weights), Path(str(args.output_dir))
    with Scratch(folder, ranks) as scratch:
        if not inputs.adapters:
            written = ranks.own(lambda: open_checkpoint(str(folder)))
            return compare_logits(Subject(scratch.runnable(base), round_to=args.torch_dtype), Subject(written), options)
        # peft needs its base in transformers. If that took a conversion, the conversion is checked first.
        plain = scratch.model(base, to_mcore=False) if base.format == megatron.FORMAT else scratch.runnable(base)
        if base.format == megatron.FORMAT:
            report = compare_logits(Subject(base), Subject(plain), options)
            if not report.passed:
                return report
        unmerged = _unmerged(args, inputs, plain, scratch)
        if plan.format == sources.PEFT:
            return compare_logits(unmerged, replace(unmerged, adapters=[folder]), options)
        return compare_logits(unmerged, Subject(_merged_in_float32(args, inputs, plan, scratch, ranks)), options)


def _unmerged(args: ExportArguments, inputs: Inputs, plain: Checkpoint, scratch: Scratch) -> Subject:
    description, sites, adapters = sources.fit_all(plain.description, inputs.adapters, args._given)
    folders = [
        saved.folder
        if saved.folder and isinstance(saved.saved, PeftTensors)
        else scratch.write(*outputs.lay_out_peft(adapter, sites, {}, None))
        for saved, adapter in zip(inputs.adapters, adapters, strict=True)
    ]
    return Subject(replace(plain, known_description=description), folders)


def _merged_in_float32(args: ExportArguments, inputs: Inputs, plan: Plan, scratch: Scratch, ranks: Ranks) -> Checkpoint:
    """Rounding a merged weight to 16 bits moves the logits by more than a small fault does.

    So a float32 merge is run in the output's place, and the output must be that merge, rounded.
    """
    folder = str(args.output_dir)
    written = None if inputs.adapter_alone else ranks.own(lambda: open_checkpoint(folder))
    if written and all(info.dtype == FLOAT32 for info in written.weights.tensors.values()):
        return written
    adapters, given = (inputs.adapters, args._given) if written else ([sources.open_adapter(folder)], {})
    exact = sources.merged(replace(inputs.base_with_weights, account=Account()), adapters, given, FLOAT32)
    exact = scratch.model(replace(exact, weights=CastStore(exact.weights, FLOAT32)), args.to_mcore)
    if written:
        rounded = CastStore(exact.weights, main_dtype(written.weights.tensors))
        report = ranks.own(
            lambda: compare_tensors(rounded, CastStore(written.weights, main_dtype(rounded.tensors)), Progress())
        )
        if not report.passed:
            raise BridgeError(f"{folder} does not hold the merge of {some_of(report.differences)}. Convert it again.")
        plan.source.account.notes.append("The check ran the merge in float32. The output is that merge, rounded.")
    return exact

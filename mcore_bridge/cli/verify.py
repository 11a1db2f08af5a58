"""The `verify` command, in its three forms."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, fields, replace
from typing import Any

from mcore_bridge.checkpoints import huggingface, megatron, mindspore
from mcore_bridge.checkpoints.checkpoint import SKIPPED, Account, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.sources import ADAPTER_ITERATION, detect_format, find, open_checkpoint, two_models
from mcore_bridge.cli import render
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import is_same_file
from mcore_bridge.formats.huggingface.hub import is_hub_id, locate
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.mapping.store import JoinedStore, total_bytes
from mcore_bridge.storage.reading import reads_from_afar
from mcore_bridge.transfer.agreement import require_agreement
from mcore_bridge.transfer.memory import budget_threads, peak_bytes
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.verify.preflight import require_messages, require_place_for_report
from mcore_bridge.verify.report import ConfigDifference
from mcore_bridge.verify.settings import compare_settings


def run(flags: Namespace, ranks: Ranks) -> int:
    if (flags.report or flags.messages) and not flags.logits:
        raise BridgeError("--report and --messages belong to the logits check. Add --logits.")
    if flags.optimizer_state and (flags.logits or not flags.second):
        raise BridgeError("--optimizer_state compares the tensors of two checkpoints. Name both, and drop --logits.")
    if flags.logits and not flags.second:
        raise BridgeError("--logits compares two checkpoints. Name the second.")
    with show_progress() as progress, redirect_stdout(sys.stderr), (read := Ledger()).reading():
        report, lines = _verify_pair(flags, read, progress, ranks) if flags.second else _verify_files(flags, progress)
    return render.finish(flags.json, report["passed"], report, lines)


def _verify_files(flags: Namespace, progress: Progress) -> tuple[dict[str, Any], list[str]]:
    from mcore_bridge.verify.checksums import check_files

    report = check_files(
        locate(flags.first, weights=True), progress, budget_threads(flags.max_memory, flags.threads, peak_bytes())[0]
    )
    lines = render.difference_lines(report.differences, report.compared, "files", "are as written")
    return asdict(report), [*render.account_lines(Account(warnings=report.warnings)), *lines]


def _verify_pair(flags: Namespace, read: Ledger, progress: Progress, ranks: Ranks) -> tuple[dict[str, Any], list[str]]:
    progress.begin("Reading the checkpoints")
    earlier_peak = peak_bytes()
    with read.recording():
        first, second = sides = ranks.on_all(lambda: [_as_trained(side, flags) for side in _open_pair(flags)])
    require_agreement(read, ranks)
    described = [checkpoint.known_description for checkpoint in (first, second)]
    require_messages(flags.messages, any(description and description.tokenizer_folder for description in described))
    ranks.first(lambda: require_place_for_report(flags.report, read.stamps, flags.messages))
    for checkpoint in (first, second):
        if checkpoint.adapter:
            checkpoint.account.warnings.append(f"{checkpoint.path} holds an adapter too. Only its base is compared.")
    compared = [side.account.skip_matching(side.all_tensors, () if flags.logits else flags.skip) for side in sides]
    if flags.optimizer_state:
        from mcore_bridge.optimizer.reading import states_to_compare

        with read.recording():
            compared = [JoinedStore(*pair) for pair in zip(compared, states_to_compare(*sides), strict=True)]
    if flags.skip and not any(SKIPPED in side.account.skipped for side in sides):
        first.account.warnings.append("--skip matches no tensor on either side.")
    if not any(total_bytes(store.tensors) for store in compared):
        cause = "--skip leaves out every tensor. Narrow it." if flags.skip else "They hold no values. Name others."
        raise BridgeError(f"There is nothing to compare in {first.path} and {second.path}. {cause}")
    if is_same_file(first.path, second.path):
        first.account.warnings.append(f"Both sides are {first.path}, which is compared with itself.")
    if flags.logits:
        dtype = parse_float_dtype(flags.test_convert_dtype, "--test_convert_dtype")
        progress.begin("Checking the logits")
        from mcore_bridge.modeling.libraries import require_libraries

        ranks.on_all(require_libraries)
        from mcore_bridge.verify.logits import CheckOptions, compare_logits
        from mcore_bridge.verify.scratch import Scratch

        options = CheckOptions(
            dtype.name,
            flags.messages,
            flags.max_memory,
            flags.report,
            ranks=ranks,
            trust_remote_code=flags.trust_remote_code,
        )
        with Scratch(None, ranks) as scratch:
            logits = compare_logits(scratch.runnable(first), scratch.runnable(second), options)
        report, lines = asdict(logits), logits.sentences
    else:
        from mcore_bridge.verify.tensors import compare_tensors

        tensors = compare_tensors(
            compared[0],
            compared[1],
            progress,
            budget_threads(flags.max_memory, flags.threads, earlier_peak, reads_from_afar())[0],
        )
        settings = _differing_settings(first, second)
        report = asdict(tensors) | {"config_differences": [asdict(difference) for difference in settings]}
        lines = render.difference_lines(tensors.differences, tensors.compared, "tensors", "are equal, bit for bit")
        lines += (f"Warning: the configs compute differently: {difference}." for difference in settings)
    ranks.on_all(read.require_unchanged)
    account = first.account + second.account
    return report | asdict(account), [*render.account_lines(account), *lines]


def _as_trained(checkpoint: Checkpoint, flags: Namespace) -> Checkpoint:
    """The checkpoint with its own LoRA factors applied.

    Megatron's and MindFormers' factors are merged, as a conversion does. A state dict stands for its base.
    """
    if not checkpoint.adapter or checkpoint.format not in (megatron.FORMAT, mindspore.FORMAT, ADAPTER_ITERATION):
        return checkpoint
    from mcore_bridge.lora.sources import SavedAdapter, merged

    given = {} if flags.lora_alpha is None else {"lora_alpha": flags.lora_alpha}
    return merged(checkpoint, [SavedAdapter(checkpoint.adapter)], given, None)


def _differing_settings(first: Checkpoint, second: Checkpoint) -> list[ConfigDifference]:
    """The settings in which the two sides differ.

    Tensors can be compared without a config, or with one that no family reads.
    """
    try:
        return compare_settings(first, second)
    except BridgeError as error:
        ours, theirs = (side.known_description and side.known_description.config for side in (first, second))
        if ours != theirs:
            first.account.warnings.append(f"The configs were not compared: {error}")
        return []


def _open_pair(flags: Namespace) -> tuple[Checkpoint, Checkpoint]:
    """A side that carries no config borrows that of a Hugging Face side."""
    names = (flags.first, flags.second)
    opened = {}
    for name in names:
        if not is_hub_id(name) and (both := two_models(find(name, weights=False).path)):
            raise BridgeError(both)
    for name in names:
        if detect_format(name) == huggingface.FORMAT:
            opened[name] = open_checkpoint(name, OpenOptions(skip=flags.skip))
            if flags.model and not opened[name].known_description:
                opened[name] = open_checkpoint(name, OpenOptions(flags.model, skip=flags.skip))
    borrowed = next((checkpoint.known_description for checkpoint in opened.values()), None)
    first, second = (opened.get(name) or _open_converted(name, flags, borrowed) for name in names)
    return first, second


def _open_converted(name: str, flags: Namespace, borrowed: Description | None) -> Checkpoint:
    """Open a side that has names of its own. Its rules need all of the model's tensors, also those not compared."""
    options = open_options(flags, borrowed)
    try:
        return open_checkpoint(name, options)
    except BridgeError:
        if flags.skip and not flags.logits:
            with suppress(BridgeError):
                return open_checkpoint(name, replace(options, skip=()))
        raise


def open_options(flags: Namespace, fallback: Description | None = None) -> OpenOptions:
    given = {option.name: getattr(flags, option.name) for option in fields(OpenOptions) if option.name in flags}
    return OpenOptions(**given, fallback=fallback)

"""The `verify` command, in its three forms."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from typing import Any

from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.sources import detect_format, open_checkpoint
from mcore_bridge.cli import render
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import locate
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.transfer.memory import budget_threads
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks


def run(flags: Namespace, ranks: Ranks) -> int:
    if (flags.report or flags.messages) and not flags.logits:
        raise BridgeError("--report and --messages belong to the logits check. Add --logits.")
    if flags.logits and not flags.second:
        raise BridgeError("--logits compares two checkpoints. Name the second.")
    with show_progress() as progress, redirect_stdout(sys.stderr):
        report, lines = _verify_pair(flags, progress, ranks) if flags.second else _verify_files(flags, progress)
    return render.finish(flags.json, report["passed"], report, lines)


def _verify_files(flags: Namespace, progress: Progress) -> tuple[dict[str, Any], list[str]]:
    from mcore_bridge.verify.checksums import check_files

    report = check_files(
        locate(flags.first, weights=True), progress, budget_threads(flags.max_memory, flags.threads)[0]
    )
    return asdict(report), render.difference_lines(report.differences, report.compared, "files", "are as written")


def _verify_pair(flags: Namespace, progress: Progress, ranks: Ranks) -> tuple[dict[str, Any], list[str]]:
    progress.begin("Reading the checkpoints")
    first, second = ranks.own(lambda: _open_pair(flags))
    for checkpoint in (first, second):
        if checkpoint.adapter:
            checkpoint.account.warnings.append(f"{checkpoint.path} holds an adapter too. Only its base is compared.")
    if flags.logits:
        dtype = parse_float_dtype(flags.test_convert_dtype, "--test_convert_dtype")
        progress.begin("Checking the logits")
        from mcore_bridge.verify.logits import CheckOptions, compare_logits
        from mcore_bridge.verify.scratch import Scratch
        from mcore_bridge.verify.trace import Subject

        options = CheckOptions(
            dtype.name,
            flags.messages,
            flags.max_memory,
            flags.report,
            ranks=ranks,
            trust_remote_code=flags.trust_remote_code,
        )
        with Scratch(None, ranks) as scratch:
            logits = compare_logits(Subject(scratch.runnable(first)), Subject(scratch.runnable(second)), options)
        report, lines = asdict(logits), [logits.verdict]
    else:
        from mcore_bridge.verify.tensors import compare_tensors

        tensors = compare_tensors(
            first.all_tensors, second.all_tensors, progress, budget_threads(flags.max_memory, flags.threads)[0]
        )
        report = asdict(tensors)
        lines = render.difference_lines(tensors.differences, tensors.compared, "tensors", "are equal, bit for bit")
    account = first.account + second.account
    return report | asdict(account), [*render.account_lines(account), *lines]


def _open_pair(flags: Namespace) -> tuple[Checkpoint, Checkpoint]:
    """A side that carries no config borrows that of a Hugging Face side."""
    names = (flags.first, flags.second)
    opened = {}
    for name in names:
        if detect_format(name) == huggingface.FORMAT:
            opened[name] = open_checkpoint(name, OpenOptions(skip=flags.skip))
            if flags.model and not opened[name].known_description:
                opened[name] = open_checkpoint(name, OpenOptions(flags.model, skip=flags.skip))
    borrowed = next((checkpoint.known_description for checkpoint in opened.values()), None)
    first, second = (opened.get(n) or open_checkpoint(n, open_options(flags, borrowed)) for n in names)
    return first, second


def open_options(flags: Namespace, fallback: Description | None = None) -> OpenOptions:
    given = {option.name: getattr(flags, option.name) for option in fields(OpenOptions) if option.name in flags}
    return OpenOptions(**given, fallback=fallback)

"""The `verify` command, in its three forms."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Account, PeftTensors
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.cli import render
from mcore_bridge.cli.iterations import pick_saves
from mcore_bridge.cli.pairs import differing_settings, names_an_adapter, open_pair, tensors_to_compare
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import locate
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.mapping.store import Store, total_bytes
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.reading import reads_from_afar
from mcore_bridge.transfer.agreement import require_agreement
from mcore_bridge.transfer.memory import budget_threads, peak_bytes
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transforms.finite import Findings, warnings_of
from mcore_bridge.verify.checksums import check_files
from mcore_bridge.verify.preflight import require_messages, require_place_for_report
from mcore_bridge.verify.tensors import compare_tensors, look_through


def run(flags: Namespace, ranks: Ranks) -> int:
    if (flags.report or flags.messages) and not flags.logits:
        raise BridgeError("--report and --messages belong to the logits check. Add --logits.")
    if flags.optimizer_state and (flags.logits or not flags.second):
        raise BridgeError("--optimizer_state compares the tensors of two checkpoints. Name both, and drop --logits.")
    if flags.logits and not flags.second:
        raise BridgeError("--logits compares two checkpoints. Name the second.")
    pick_saves(flags, "first", "second")
    with show_progress() as progress, redirect_stdout(sys.stderr), (read := Ledger()).reading():
        report, lines = (
            _verify_pair(flags, read, progress, ranks) if flags.second else _verify_files(flags, read, progress)
        )
    return render.finish(flags.json, report["passed"], report, lines)


def _verify_files(flags: Namespace, read: Ledger, progress: Progress) -> tuple[dict[str, Any], list[str]]:
    path = locate(flags.first, weights=True)
    threads = budget_threads(flags.max_memory, flags.threads, peak_bytes(), bool(in_bucket(path)))[0]
    report, found = check_files(path, progress, threads), {}
    warnings = list(report.warnings)
    if report.passed:
        try:
            with read.recording():
                found = _not_finite_in(_saved_values(flags.first), progress, threads)
        except BridgeError as error:
            warnings.append(f"The values were not searched for NaN and Inf: {error}")
    warnings += warnings_of(found, path)
    lines = render.difference_lines(report.differences, report.compared, "files", "are as written")
    whole = asdict(report) | {"warnings": warnings, "not_finite": {"first": found}}
    return whole, [*render.account_lines(Account(warnings=warnings)), *lines]


def _saved_values(name: str) -> Store:
    if not names_an_adapter(name):
        checkpoint = open_checkpoint(name)
        return checkpoint.adapter.tensors if isinstance(checkpoint.adapter, PeftTensors) else checkpoint.all_tensors
    from mcore_bridge.lora.sources import open_adapter

    saved = open_adapter(name).saved
    return saved.tensors if isinstance(saved, PeftTensors) else saved.weights


def _not_finite_in(store: Store, progress: Progress, threads: int | None) -> dict[str, str]:
    progress.begin("Looking for NaN and Inf", total_bytes(store.tensors))
    look_through(store, findings := Findings(), progress, threads)
    return findings.by_tensor()


def _verify_pair(flags: Namespace, read: Ledger, progress: Progress, ranks: Ranks) -> tuple[dict[str, Any], list[str]]:
    progress.begin("Reading the checkpoints")
    earlier_peak = peak_bytes()
    with read.recording():
        first, second = sides = ranks.on_all(lambda: open_pair(flags))
    require_agreement(read, ranks)
    described = [checkpoint.known_description for checkpoint in (first, second)]
    require_messages(flags.messages, any(description and description.tokenizer_folder for description in described))
    ranks.first(lambda: require_place_for_report(flags.report, read.stamps, flags.messages))
    with read.recording():
        compared = tensors_to_compare(sides, flags, () if flags.logits else flags.skip)
    threads = (
        None if flags.logits else budget_threads(flags.max_memory, flags.threads, earlier_peak, reads_from_afar())[0]
    )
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
        if not logits.passed:  # Only then is it worth another pass over the weights.
            found = ranks.first(lambda: [_not_finite_in(store, progress, threads) for store in compared])
            report["not_finite"] = dict(zip(("first", "second"), found, strict=True))
    else:
        tensors = compare_tensors(compared[0], compared[1], progress, threads)
        settings = differing_settings(first, second)
        report = asdict(tensors) | {"config_differences": [asdict(difference) for difference in settings]}
        lines = render.difference_lines(tensors.differences, tensors.compared, "tensors", "are equal, bit for bit")
        lines += (f"Warning: the configs compute differently: {difference}." for difference in settings)
    ranks.on_all(read.require_unchanged)
    for side, own in zip(sides, report.get("not_finite", {}).values(), strict=False):
        side.account.warnings += warnings_of(own, side.path)
    account = first.account + second.account
    return report | asdict(account), [*render.account_lines(account), *lines]

"""What each command does. Each returns its exit code."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from typing import Any

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.huggingface import ADAPTER_CONFIG
from mcore_bridge.checkpoints.sources import detect_format, open_checkpoint
from mcore_bridge.checkpoints.summary import summarise
from mcore_bridge.cli import render
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.cli.unify import run as run_unify
from mcore_bridge.conversion import run_export
from mcore_bridge.errors import BridgeError
from mcore_bridge.families.registry import all_families, how_checked
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.huggingface.hub import absolute, locate
from mcore_bridge.formats.huggingface.reader import SINGLE_FILE
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.transfer.memory import budget_threads
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks


def convert(flags: Namespace, ranks: Ranks) -> int:
    ranks.own(lambda: _name_the_source(flags))
    return export(flags, ranks)


def _name_the_source(flags: Namespace) -> None:
    """Puts SOURCE and OUTPUT under the flags that `export` has for them."""
    if flags.output and "output_dir" in flags:
        raise BridgeError("The output is given twice. Use either OUTPUT or --output_dir.")
    if flags.output:
        flags.output_dir = flags.output
    source_format = _format_of(flags.source)
    if source_format == "peft":
        flags.adapters = [flags.source, *getattr(flags, "adapters", ())]
    elif source_format == huggingface.FORMAT and "model" not in flags:
        flags.model = flags.source
    else:
        homes = {megatron.FORMAT: "mcore_model", "torch_dist adapter": "mcore_adapter"}
        if (home := homes.get(source_format, "checkpoint")) in flags:
            raise BridgeError(f"The source is given twice. Use either SOURCE or --{home}.")
        setattr(flags, home, flags.source)


def _format_of(name: str) -> str:
    """A folder that holds a model is no adapter, and is spared the look for one."""
    path = absolute(name)
    only_adapter = (
        (path / ADAPTER_CONFIG).exists()
        and not any(path.glob("*model*.index.json"))
        and not (path / SINGLE_FILE).exists()
    )
    if path.is_dir() and (only_adapter or not (root_of(path) / CONFIG).exists()):
        from mcore_bridge.lora.sources import adapter_format

        return adapter_format(path) or detect_format(name)
    return detect_format(name)


def export(flags: Namespace, ranks: Ranks) -> int:
    given = {option.name: getattr(flags, option.name) for option in fields(ExportArguments) if option.name in flags}
    with show_progress() as progress, redirect_stdout(sys.stderr):
        result = run_export(ranks.own(lambda: ExportArguments(**given)), progress, ranks)
    passed = result.precision is None or result.precision.passed
    return _finish(flags, passed, asdict(result), render.export_lines(result))


def verify(flags: Namespace, ranks: Ranks) -> int:
    if (flags.report or flags.messages) and not flags.logits:
        raise BridgeError("--report and --messages belong to the logits check. Add --logits.")
    if flags.logits and not flags.second:
        raise BridgeError("--logits compares two checkpoints. Name the second.")
    with show_progress() as progress, redirect_stdout(sys.stderr):
        report, lines = _verify_pair(flags, progress, ranks) if flags.second else _verify_files(flags, progress)
    return _finish(flags, report["passed"], report, lines)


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
    first, second = (opened.get(n) or open_checkpoint(n, _open_options(flags, borrowed)) for n in names)
    return first, second


def _open_options(flags: Namespace, fallback: Description | None = None) -> OpenOptions:
    given = {option.name: getattr(flags, option.name) for option in fields(OpenOptions) if option.name in flags}
    return OpenOptions(**given, fallback=fallback)


def inspect(flags: Namespace, ranks: Ranks) -> int:
    with show_progress() as progress:
        progress.begin("Reading the checkpoint")
        summary = summarise(flags.path, _open_options(flags))
    if flags.json:
        render.show_json({"ok": True, **summary})
    else:
        render.show_summary(summary)
    return 0


def unify(flags: Namespace, ranks: Ranks) -> int:
    return ranks.first(lambda: run_unify(flags))


def families(flags: Namespace, ranks: Ranks) -> int:
    rows = [
        {
            "model_type": family.model_type,
            "checked": how_checked(family),
            "stock_megatron": family.stock,
        }
        for family in all_families().values()
    ]
    if flags.json:
        render.show_json({"ok": True, "families": rows})
    else:
        cells = [(str(r["model_type"]), str(r["checked"]), "yes" if r["stock_megatron"] else "no") for r in rows]
        render.show_table(("model_type", "logits checked with", "trains in stock Megatron"), cells)
    return 0


def _finish(flags: Namespace, passed: bool, report: dict[str, Any], lines: list[str]) -> int:
    if flags.json:
        render.show_json({"ok": passed, **report})
    else:
        render.show(lines)
    return 0 if passed else 1

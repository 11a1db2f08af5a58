"""What each command does. Each returns its exit code."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, fields, replace

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.summary import summarise
from mcore_bridge.cli import render
from mcore_bridge.cli.pairs import format_of, open_options
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.cli.unify import run as run_unify
from mcore_bridge.conversion import ExportResult, run_export
from mcore_bridge.conversion.followed import Followed
from mcore_bridge.conversion.request import Request
from mcore_bridge.conversion.resolve import resolve
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import at_revision, is_hub_id
from mcore_bridge.formats.huggingface.unfetched import without_downloads
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import path_of
from mcore_bridge.lora import MEGATRON_ADAPTER, PEFT
from mcore_bridge.registry import all_families, how_checked
from mcore_bridge.transfer.memory import peak_bytes
from mcore_bridge.transfer.ranks import Ranks


def convert(flags: Namespace, ranks: Ranks) -> int:
    return _conversion(flags, ranks, _request_of_source)


def export(flags: Namespace, ranks: Ranks) -> int:
    return _conversion(flags, ranks, _request_of)


def average(flags: Namespace, ranks: Ranks) -> int:
    from mcore_bridge.cli.average import request_for

    return _conversion(flags, ranks, lambda flags: request_for(flags, _request_of_source))


def _conversion(flags: Namespace, ranks: Ranks, request_of: Callable[[Namespace], Request]) -> int:
    def run(flags: Namespace, followed: Followed | None = None) -> ExportResult:
        def request() -> Request:
            with Ledger().recording():  # so that what telling the source's format has parsed is not parsed again
                return replace(request_of(flags), followed=followed)

        with show_progress() as progress, redirect_stdout(sys.stderr):
            earlier_peak = peak_bytes()
            return run_export(ranks.on_all(request), progress, ranks, earlier_peak)

    if "iteration" not in flags:
        result = run(flags)
    else:
        from mcore_bridge.cli import iterations

        named = ranks.on_all(lambda: iterations.Run.named_in(flags))
        if flags.iteration == iterations.ALL:
            return iterations.follow(named, ranks, run)
        save, output = ranks.first(named.one_save)
        result = run(named.flags_for(save.path, output))
        result.warnings += [f"{save.path} was converted, though {save.unfinished}."] if save.unfinished else []
    return render.finish(flags.json, result.passed, asdict(result), render.export_lines(result))


def _request_of(flags: Namespace) -> Request:
    return resolve(
        ExportArguments(**{f.name: getattr(flags, f.name) for f in fields(ExportArguments) if f.name in flags})
    )


def _request_of_source(flags: Namespace) -> Request:
    _name_the_source(flags)
    return _request_of(flags)


def _name_the_source(flags: Namespace) -> None:
    """Put SOURCE under the flag that `export` has for its format."""
    if is_hub_id(flags.source):
        flags.source = at_revision(flags.source, vars(flags).pop("revision", None))
    source_format = format_of(flags.source)
    if source_format == PEFT:
        flags.adapters = [flags.source, *getattr(flags, "adapters", ())]
    elif source_format == huggingface.FORMAT and "model" not in flags:
        flags.model = flags.source
    else:
        homes = {megatron.FORMAT: "mcore_model", MEGATRON_ADAPTER: "mcore_adapter"}
        if (home := homes.get(source_format, "checkpoint")) in flags:
            raise BridgeError(f"The source is given twice. Use either SOURCE or --{home}.")
        setattr(flags, home, flags.source)


def verify(flags: Namespace, ranks: Ranks) -> int:
    from mcore_bridge.cli.verify import run  # Each command imports only what it needs, which `--help` is spared too.

    return run(flags, ranks)


def diff(flags: Namespace, ranks: Ranks) -> int:
    from mcore_bridge.cli.diff import run

    return ranks.first(lambda: run(flags))


def inspect(flags: Namespace, ranks: Ranks) -> int:
    from mcore_bridge.cli.iterations import pick_saves
    from mcore_bridge.optimizer.reading import find_state

    pick_saves(flags, "path")
    with show_progress() as progress, without_downloads(), Ledger().recording():
        progress.begin("Reading the checkpoint")
        summary = summarise(flags.path, open_options(flags))
        state = find_state(summary["format"], path_of(summary["path"]))
        summary["optimizer_state"] = state and state.kind
    if flags.json:
        render.show_json({"ok": True, **summary})
    else:
        render.show_summary(summary)
    return 0


def unify(flags: Namespace, ranks: Ranks) -> int:
    return ranks.first(lambda: run_unify(flags))


def doctor(flags: Namespace, ranks: Ranks) -> int:
    from mcore_bridge.cli.doctor import run

    return run(flags, ranks)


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

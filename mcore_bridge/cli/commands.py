"""What each command does. Each returns its exit code."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, fields

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints import huggingface, megatron
from mcore_bridge.checkpoints.sources import HUGGINGFACE_ENTRIES, detect_format, find
from mcore_bridge.checkpoints.summary import summarise
from mcore_bridge.cli import render
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.cli.unify import run as run_unify
from mcore_bridge.cli.verify import open_options
from mcore_bridge.cli.verify import run as run_verify
from mcore_bridge.conversion import run_export
from mcore_bridge.conversion.request import Request
from mcore_bridge.conversion.resolve import resolve
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from mcore_bridge.formats.huggingface.hub import at_revision, is_hub_id, locate
from mcore_bridge.formats.huggingface.unfetched import without_downloads
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import path_of
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.registry import all_families, how_checked
from mcore_bridge.transfer.memory import peak_bytes
from mcore_bridge.transfer.ranks import Ranks


def convert(flags: Namespace, ranks: Ranks) -> int:
    return export(flags, ranks, _name_the_source)


def _name_the_source(flags: Namespace) -> None:
    """Puts SOURCE and OUTPUT under the flags that `export` has for them."""
    if flags.output and "output_dir" in flags:
        raise BridgeError("The output is given twice. Use either OUTPUT or --output_dir.")
    if flags.output:
        flags.output_dir = flags.output
    if is_hub_id(flags.source):
        flags.source = at_revision(flags.source, vars(flags).pop("revision", None))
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
    if is_hub_id(name):
        folder = locate(name, weights=False)
        return "peft" if (folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists() else detect_format(name)
    path = find(name, weights=False).path
    has_model = any((path / entry).exists() for entry in HUGGINGFACE_ENTRIES)
    if path.is_dir() and not has_model and ((path / ADAPTER_CONFIG).exists() or not (root_of(path) / CONFIG).exists()):
        from mcore_bridge.lora.sources import adapter_format, refuse_named_adapters

        refuse_named_adapters(path)
        return adapter_format(path) or detect_format(name)
    return detect_format(name)


def export(flags: Namespace, ranks: Ranks, prepare: Callable[[Namespace], None] = lambda _: None) -> int:
    def request() -> Request:
        with Ledger().recording():  # so that what telling the source's format has parsed is not parsed again
            prepare(flags)
            given = {f.name: getattr(flags, f.name) for f in fields(ExportArguments) if f.name in flags}
            return resolve(ExportArguments(**given))

    with show_progress() as progress, redirect_stdout(sys.stderr):
        earlier_peak = peak_bytes()
        result = run_export(ranks.on_all(request), progress, ranks, earlier_peak)
    passed = result.precision is None or result.precision.passed
    return render.finish(flags.json, passed, asdict(result), render.export_lines(result))


def verify(flags: Namespace, ranks: Ranks) -> int:
    return run_verify(flags, ranks)


def inspect(flags: Namespace, ranks: Ranks) -> int:
    from mcore_bridge.optimizer.reading import find_state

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

"""Results as text for people, or as one JSON object."""

import json
import math
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from mcore_bridge.conversion import ExportResult
from mcore_bridge.errors import some_of
from mcore_bridge.lora import ADAPTER_FORMATS
from mcore_bridge.sizes import format_size

_LISTED_DIFFERENCES = 50
_LINE_WIDTH = 96


class Accounted(Protocol):
    @property
    def skipped(self) -> Mapping[str, Sequence[str]]: ...
    @property
    def notes(self) -> Sequence[str]: ...
    @property
    def warnings(self) -> Sequence[str]: ...


def printable(text: str) -> str:
    """The text with control characters as escapes.

    Names come from files that anyone may have written, so no control character reaches the terminal.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(lines: Iterable[str], stream: Any = None) -> None:
    print("\n".join(map(printable, lines)), file=stream or sys.stdout, flush=True)


def show_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(value), indent=2), flush=True)


def finish(as_json: bool, passed: bool, report: Mapping[str, Any], lines: Iterable[str]) -> int:
    """Shows a command's outcome, and returns its exit code."""
    if as_json:
        show_json({"ok": passed, **report})
    else:
        show(lines)
    return 0 if passed else 1


def _finite(value: Any) -> Any:
    """The value with each NaN and infinity replaced, since JSON has neither."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def export_lines(result: ExportResult) -> list[str]:
    kind = "adapter" if result.output_format in ADAPTER_FORMATS else "model"
    # Megatron stacks the layers, so its count of tensors would look like a loss beside the source's.
    count = "" if result.output_format.startswith("torch_dist") else f"{result.tensors:,} tensors, "
    what = f"a {result.family} {kind} ({count}{format_size(result.bytes)})"
    lines = [f"{'Would write' if result.dry_run else 'Wrote'} {what} to {result.output_dir}"]
    if result.dry_run:
        free = "unknown" if result.free_bytes is None else format_size(result.free_bytes)
        memory = f"{format_size(result.memory_bytes)} on {result.threads} threads"
        lines.append(
            f"{result.source_format} to {result.output_format}, {len(result.files)} files. "
            f"Free space: {free}. Memory: {memory}."
        )
    else:
        resumed = f", of which {format_size(result.resumed_bytes)} was already there" if result.resumed_bytes else ""
        lines.append(f"{result.source_format} to {result.output_format} in {result.seconds:.1f} s{resumed}.")
    lines += account_lines(result)
    if result.precision:
        lines += result.precision.sentences
    if result.megatron_flags:
        lines += ["", "Megatron-LM flags for this model (--use-checkpoint-args restores only some):"]
        lines += _wrap_flags(result.megatron_flags)
    return lines


def account_lines(account: Accounted) -> list[str]:
    left_out = (f"Left out ({reason}): {some_of(names, 3)}." for reason, names in account.skipped.items())
    return [*left_out, *account.notes, *(f"Warning: {warning}" for warning in account.warnings)]


def _wrap_flags(flags: Sequence[str]) -> list[str]:
    rows = [" "]
    for flag in map(_for_a_shell, flags):
        if len(rows[-1]) + len(flag) > _LINE_WIDTH:
            rows[-1] += " \\"
            rows.append(" ")
        rows[-1] += f" {flag}"
    return rows


def _for_a_shell(flag: str) -> str:
    """What cannot be printed is shown as an escape, which a shell reads back only within $'...'."""
    if flag.isprintable():
        return flag
    name, value = shlex.split(flag)
    plain = (c if c.isprintable() and c not in "\\'" else "".join(f"\\x{b:02x}" for b in os.fsencode(c)) for c in value)
    return f"{name} $'{''.join(plain)}'"


def difference_lines(differences: Mapping[str, str], compared: int, what: str, all_well: str) -> list[str]:
    if not differences:
        return [f"All {compared:,} {what} {all_well}."]
    listed = [f"  {name}: {how}" for name, how in list(differences.items())[:_LISTED_DIFFERENCES]]
    more = len(differences) - len(listed)
    rest = [f"  and {more:,} more, which --json lists"] if more else []
    return [f"{len(differences):,} of {compared:,} {what} differ:", *listed, *rest]


def show_summary(summary: Mapping[str, Any]) -> None:
    rows = {
        "path": summary["path"],
        "format": summary["format"],
        "family": summary["family"] or "unknown",
        "size": f"{format_size(summary['bytes'])}, {summary['parameters']:,} parameters",
        "tensors": ", ".join(f"{count:,} {dtype}" for dtype, count in summary["dtypes"].items()),
        **summary["layout"],
        "optimizer state": summary["optimizer_state"] or "none",
        **{f"{name} from": origin for name, origin in summary["found"].items()},
        **({"note": " ".join(summary["notes"])} if summary["notes"] else {}),
        **({"problem": summary["problem"]} if summary["problem"] else {}),
        **({"warning": " ".join(summary["warnings"])} if summary["warnings"] else {}),
    }
    show_table(None, [(name, str(value)) for name, value in rows.items()])


def show_table(headings: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console  # Only the commands that draw a table pay for the import.
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(heading, overflow="fold") for heading in headings or ("", "")]
    table = Table(*columns, show_header=bool(headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)

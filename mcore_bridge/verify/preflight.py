"""Refuses a check's own arguments before anything is written or run. It needs no torch."""

from collections.abc import Collection
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import is_same_file
from mcore_bridge.formats.paths import absolute, nearest_folder
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.training import read_messages
from mcore_bridge.transfer.vacancy import is_reserved, require_apart, require_writable


def require_messages(messages: str | None, has_tokenizer: bool) -> None:
    if messages is not None:
        read_messages(messages)
        if not has_tokenizer:
            raise BridgeError("--messages needs the model's tokenizer. Pass a model that has one with --model.")


def require_place_for_report(
    report: str | None, inputs: Collection[Path], messages: str | None, output: Path | None = None
) -> None:
    """Refuse a place where the report would do harm.

    The page may replace an earlier page, but no file of a model, and may not become one.
    """
    if report is None:
        return
    path = absolute(report, to_be_made=True)
    is_file = isinstance(messages, str | Path) and not str(messages).lstrip().startswith(("[", "{"))
    read = [*inputs, *([absolute(str(messages))] if is_file else [])]
    if path.is_file() and any(file.exists() and is_same_file(path, file) for file in read):
        raise BridgeError(f"{path} is a file of the input, which is never written to. Name another --report.")
    if path.is_file() and not _is_page(path):
        raise BridgeError(f"{path} exists and is no page, so it is not replaced. Name another --report.")
    home = path.parent if in_bucket(path) else nearest_folder(path.parent)
    if path.is_dir() or (output and path.resolve() in (output.resolve(), *output.resolve().parents)):
        raise BridgeError(f"{path} is a folder. Give --report a file's name, such as {path / 'report.html'}.")
    if home != path.parent and (blocking := home / path.relative_to(home).parts[0]).exists():
        raise BridgeError(f"{blocking} is not a folder. Name another --report.")
    require_apart(path, inputs, "--report")
    within = (
        path.resolve().relative_to(output.resolve()) if output and output.resolve() in path.resolve().parents else None
    )
    if within and is_reserved(within.parts[0]):
        raise BridgeError(f"{path} would be taken for a part of the output. Name another --report, ending in .html.")
    if not in_bucket(path):
        require_writable(path if path.exists() else home)


def _is_page(path: Path) -> bool:
    """An empty file counts, since `mktemp` makes one."""
    with path.open("rb") as file:
        return path.suffix in (".html", ".htm") or file.read(14).lower() in (b"", b"<!doctype html")

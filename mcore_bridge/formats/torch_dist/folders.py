"""Megatron's folders: a root with a tracker, and one folder per iteration."""

import json
from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of

TRACKER = "latest_checkpointed_iteration.txt"
METADATA = ".metadata"
BACKENDS = "metadata.json"
COMMON = "common.pt"


def iteration_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def is_root(path: Path) -> bool:
    return (path / TRACKER).exists() or bool(_iterations(path))


def is_iteration(path: Path) -> bool:
    return (path / METADATA).exists() or (path / COMMON).exists() or any(path.glob("*.distcp"))


def root_of(path: Path) -> Path:
    """Where the files that describe all iterations are. A lone iteration folder is its own root."""
    named_as_iteration = path.name == "release" or path.name.startswith("iter_")
    return path.parent if named_as_iteration and not is_root(path) else path


def iteration_folder(path: Path) -> Path:
    """The iteration that a root's tracker names, or `path` itself if that is one."""
    if is_iteration(path) or not is_root(path):
        return path
    tracker, present = path / TRACKER, _iterations(path)
    way_out = f"Name an iteration's folder instead: {some_of(p.name for p in present) or 'there is none'}."
    if not tracker.exists():
        if len(present) == 1:
            return present[0]
        raise BridgeError(f"{path} has no {TRACKER} to tell which iteration is complete. {way_out}")
    with tracker.open("rb") as file:
        data = file.read(64)
    text = data.decode(json.detect_encoding(data), "replace").strip()  # PowerShell's `>` writes UTF-16.
    if text != "release" and not (text.isascii() and text.isdigit()):
        raise BridgeError(f"{tracker} holds {text!r}, not an iteration number or `release`. {way_out}")
    folder = path / (text if text == "release" else iteration_name(int(text)))
    if not folder.is_dir():
        raise BridgeError(f"{tracker} names {folder.name}, which does not exist. {way_out}")
    return folder


def _iterations(root: Path) -> list[Path]:
    """Not mmengine's `iter_500.pth` folders."""
    numbered = (path for path in root.glob("iter_[0-9]*") if not path.suffix)
    return sorted(path for path in (*numbered, root / "release") if path.is_dir())

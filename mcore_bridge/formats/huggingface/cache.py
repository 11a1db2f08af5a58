"""What the hub's cache knows of a snapshot. It is read directly, since importing the hub's library is slow."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mcore_bridge.formats.files import read_json


def is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def repository_of(snapshot: Path) -> str:
    return snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")


def commits_of(files: Iterable[Path]) -> dict[str, str]:
    """The commit of each repository that some of these files were fetched from."""
    snapshots = {folder for parent in {file.parent for file in files} for folder in (parent, parent.parent)}
    return {repository_of(folder): folder.name for folder in sorted(snapshots) if is_snapshot(folder)}


def published_files(folder: Path) -> dict[str, Any] | None:
    """All that the repository has, fetched or not. None for another folder, or if the cache kept no listing."""
    if not is_snapshot(folder):
        return None
    listing = folder.parent.parent / "trees" / f"{folder.name}.json"
    return read_json(listing).get("files", {}) if listing.is_file() else None


def bytes_to_fetch(snapshot: Path, patterns: Sequence[str]) -> int:
    wanted = (
        item for item in (published_files(snapshot) or {}).items() if any(fnmatchcase(item[0], p) for p in patterns)
    )
    return sum(entry.get("size") or 0 for name, entry in wanted if not (snapshot / name).exists())


def size(snapshot: Path) -> int:
    """The bytes that the cache holds of a snapshot's repository, with the downloads that are under way."""
    return sum(path.stat().st_size for path in snapshot.parent.parent.glob("blobs/*"))

"""What the hub's cache knows of a snapshot. It is read directly, since importing the hub's library is slow."""

from pathlib import Path

from mcore_bridge.formats.files import read_json


def is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def published_files(folder: Path) -> list[str] | None:
    """All that the repository has, fetched or not. None for another folder, or if the cache kept no listing."""
    listing = folder.parent.parent / "trees" / f"{folder.name}.json"
    return list(read_json(listing).get("files", ())) if is_snapshot(folder) and listing.is_file() else None

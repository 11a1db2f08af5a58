"""What an output was made from, and a checksum for each of its files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import inside, json_bytes, parsing, read_json
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.version import __version__

MANIFEST = "mcore_bridge_manifest.json"
FORMAT_VERSION = 1
Checksums = dict[str, tuple[int, int]]  # each file's size and CRC-32, by its name in the folder


def manifest_file(provenance: Mapping[str, Any], checksums: Checksums) -> OutputFile:
    manifest = {
        "format_version": FORMAT_VERSION,
        "mcore_bridge_version": __version__,
        **json.loads(json.dumps(provenance, default=str)),  # A program may give a path or a tuple for any setting.
        "files": {name: {"size": size, "crc32": f"{crc:08x}"} for name, (size, crc) in checksums.items()},
    }
    return OutputFile.holding(MANIFEST, json_bytes(manifest))


def read_checksums(folder: Path) -> Checksums:
    path = folder / MANIFEST
    manifest = read_json(path)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise BridgeError(
            f"{path} has format version {manifest.get('format_version')!r}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade mcore-bridge."
        )
    with parsing(path, "manifest"):
        for name in manifest["files"]:
            inside(folder, name, path)
        return {name: (int(file["size"]), int(file["crc32"], 16)) for name, file in manifest["files"].items()}


def listed_files(folder: Path) -> Checksums:
    """As `read_checksums`, but none for a folder without a manifest that can be read."""
    with suppress(BridgeError):
        return read_checksums(folder)
    return {}

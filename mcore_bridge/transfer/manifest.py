"""What an output was made from, and a checksum for each of its files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import inside, json_bytes, parsing, read_json
from mcore_bridge.formats.huggingface.assets import MANIFEST
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.version import __version__

FORMAT_VERSION = 1


def manifest_file(provenance: Mapping[str, Any], files: Sequence[OutputFile], crcs: Mapping[str, int]) -> OutputFile:
    manifest = {
        "format_version": FORMAT_VERSION,
        "mcore_bridge_version": __version__,
        **provenance,
        "files": {file.name: {"size": file.size, "crc32": f"{crcs[file.name]:08x}"} for file in files},
    }
    return OutputFile.holding(MANIFEST, json_bytes(manifest))


def read_checksums(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and CRC-32, by its name in the folder."""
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

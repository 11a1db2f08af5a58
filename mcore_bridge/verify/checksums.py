"""Finds damage that an output has taken since it was written."""

from dataclasses import dataclass
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import MANIFEST
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.transfer.file_writer import crc_of
from mcore_bridge.transfer.manifest import read_checksums
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.threads import run_all


@dataclass(frozen=True)
class FilesReport:
    passed: bool
    compared: int
    differences: dict[str, str]  # what is wrong with each file


def check_files(path: Path, progress: Progress, threads: int | None = None) -> FilesReport:
    folder = path if (path / MANIFEST).exists() else root_of(path)
    if not (folder / MANIFEST).exists():
        raise BridgeError(
            f"{path} has no {MANIFEST}, so mcore-bridge did not write it. Name a second checkpoint to compare it with."
        )
    expected = read_checksums(folder)
    damage = {}

    def check(name: str) -> None:
        file, (size, crc) = folder / name, expected[name]
        if not file.is_file():
            damage[name] = "missing"
        elif file.stat().st_size != size:
            damage[name] = f"{file.stat().st_size:,} bytes instead of {size:,}"
        elif crc_of(file) != crc:
            damage[name] = "its checksum has changed"
        progress.advance(size)

    progress.begin("Checking", sum(size for size, _ in expected.values()))
    run_all(list(expected), check, threads)
    return FilesReport(not damage, len(expected), dict(sorted(damage.items())))

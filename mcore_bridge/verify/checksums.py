"""Finds damage that an output has taken since it was written."""

from dataclasses import dataclass, field
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.manifest import MANIFEST, read_checksums
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.transfer.checksums import crc_of
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.threads import run_all
from mcore_bridge.verify.written import added_side_files, usurpers

_WAY_OUT = "Name a second checkpoint to compare it with."


@dataclass(frozen=True)
class FilesReport:
    passed: bool
    compared: int
    differences: dict[str, str]  # what is wrong with each file
    warnings: list[str] = field(default_factory=list)


def check_files(path: Path, progress: Progress, threads: int | None = None) -> FilesReport:
    folder = path if (path / MANIFEST).exists() else root_of(path)
    if not (folder / MANIFEST).exists():
        raise BridgeError(f"{path} has no {MANIFEST}, so mcore-bridge did not write it. {_WAY_OUT}")
    expected = read_checksums(folder)
    if not expected:
        raise BridgeError(f"{folder / MANIFEST} lists no files, so there is nothing to check. {_WAY_OUT}")
    if path != folder and not any(name.startswith(f"{path.name}/") for name in expected):
        raise BridgeError(f"{folder / MANIFEST} lists no file of {path}, so mcore-bridge did not write it. {_WAY_OUT}")
    # The effects of a root's other files do not matter to one who names an iteration.
    added = {name: f"was added, and {effect}" for name, effect in usurpers(folder, expected).items()}
    damage = {name: how for name, how in added.items() if path == folder or name.startswith(f"{path.name}/")}
    strangers = len(damage)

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
    warnings = [
        f"{folder / name} was added, and changes how text is tokenised or generated. It was not checked."
        for name in added_side_files(folder, expected)
    ]
    return FilesReport(not damage, len(expected) + strangers, dict(sorted(damage.items())), warnings)

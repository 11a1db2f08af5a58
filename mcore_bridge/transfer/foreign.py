"""Staging for files that megatron-core's saver writes, so that they too appear whole or not at all."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA, TRACKER, iteration_name
from mcore_bridge.transfer.executor import commit
from mcore_bridge.transfer.file_writer import FileWriter, crc_of
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transfer.staging import Staging, require_vacant, sync


def publish_megatron_save(
    save: Callable[[Path], None],
    folder: Path,
    iteration: int,
    companions: Sequence[OutputFile],
    provenance: Mapping[str, Any],
    exist_ok: bool,
    ranks: Ranks,
) -> None:
    """Every rank calls `save` with one empty folder, which becomes the iteration's."""
    ranks.first(lambda: require_vacant(folder, exist_ok))
    staging = Staging(folder, inside=ranks.first(folder.exists))
    saved, prefix = staging.folder / "saved", iteration_name(iteration)
    tracker = OutputFile.holding(TRACKER, str(iteration).encode())

    def stage(names: Sequence[str]) -> list[tuple[OutputFile, int]]:
        staged = []
        for name in names:
            path = (saved / name).replace(staging.path_of(f"{prefix}/{name}"))
            sync(path)
            staged.append((OutputFile(f"{prefix}/{name}", path.stat().st_size), crc_of(path)))
        return staged

    def finish(staged: Sequence[tuple[OutputFile, int]]) -> None:
        crcs = FileWriter(staging, [*companions, tracker], Progress(), 0).finish(None)
        markers = [file for file, _ in staged if file.name.endswith((METADATA, BACKENDS))]
        files = [*(file for file, _ in staged if file not in markers), *companions]
        output = Output(files, [*markers, tracker], replaces=[f"{prefix}/__*_*.distcp", f"{prefix}/{COMMON}"])
        commit(staging, output, provenance, crcs | {file.name: crc for file, crc in staged})

    try:
        ranks.first(lambda: staging.acquire(uuid.uuid4().hex, exist_ok))
        ranks.first(saved.mkdir)
        ranks.own(lambda: save(saved))
        names = ranks.first(lambda: sorted(path.name for path in saved.iterdir()))
        shares = ranks.each(lambda: stage(names[ranks.rank :: ranks.size]))
        ranks.first(lambda: finish([entry for share in shares for entry in share]))
    finally:
        staging.remove()

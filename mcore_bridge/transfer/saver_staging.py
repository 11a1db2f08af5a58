"""Staging for files that megatron-core's saver writes, so that they too appear whole or not at all."""

from collections.abc import Callable, Sequence
from pathlib import Path

from mcore_bridge.formats.manifest import Checksums
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist.folders import BACKENDS, METADATA, TRACKER, iteration_name
from mcore_bridge.storage.mounts import sync
from mcore_bridge.transfer.checksums import crc_of
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.progress import Progress


def publish_megatron_save(
    save: Callable[[Path], None], delivery: Delivery, iteration: int, companions: Sequence[OutputFile]
) -> None:
    """Every rank calls `save` with one empty folder, which becomes the iteration's."""
    ranks, prefix = delivery.ranks, iteration_name(iteration)
    tracker = OutputFile.holding(TRACKER, str(iteration).encode())

    def output_with(saved: Sequence[OutputFile]) -> Output:
        markers = [file for file in saved if file.name.endswith((METADATA, BACKENDS))]
        return Output([*(file for file in saved if file not in markers), *companions], [*markers, tracker])

    def stage(paths: Sequence[Path]) -> Checksums:
        staged = {}
        for path in paths:
            name = f"{prefix}/{path.name}"
            path = path.replace(delivery.sink.path_of(name))
            sync(path)
            staged[name] = path.stat().st_size, crc_of(path)
        return staged

    # Only the saver knows its files, and one of them stands for all until then.
    with delivery.begun(output_with([OutputFile(f"{prefix}/__0_0.distcp", 0)])):
        folder = delivery.sink.path_of("saved").with_suffix("")
        ranks.on_all(lambda: folder.mkdir(parents=True, exist_ok=True))
        ranks.on_all(lambda: save(folder))
        # A mount's cache may hide what other machines wrote, so each file goes to one of the ranks that see it.
        seen = ranks.each(lambda: set(folder.iterdir()))
        viewers = [(path, [r for r, own in enumerate(seen) if path in own]) for path in sorted(set().union(*seen))]
        mine = [path for at, (path, own) in enumerate(viewers) if own[at % len(own)] == ranks.rank]
        shares = ranks.each(lambda: stage(mine))
        saved = {name: checksum for share in shares for name, checksum in share.items()}
        small = ranks.first(lambda: delivery.sink.writer([*companions, tracker], Progress(), 0).finish(None))
        delivery.commit(output_with([OutputFile(name, size) for name, (size, _) in saved.items()]), saved | small)

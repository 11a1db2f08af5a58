"""Chooses the sink for an output, by what its storage can do."""

import shutil
from contextlib import suppress
from pathlib import Path

from mcore_bridge.errors import StorageError
from mcore_bridge.storage.bucket_path import afresh, in_bucket
from mcore_bridge.storage.mounts import abilities_in, is_bucket_mount
from mcore_bridge.transfer.medium import InBucket, OnMount
from mcore_bridge.transfer.sink import BEGUN, STAGING, Sink
from mcore_bridge.transfer.staging import Staging
from mcore_bridge.transfer.whole_files import WholeFiles


def sink_for(output: Path) -> Sink:
    """The one that fits, as far as that is known without writing."""
    if in_bucket(output):
        return WholeFiles(InBucket(output))
    if is_bucket_mount(output) or (output / STAGING / BEGUN).exists():
        return WholeFiles(OnMount(output))
    return Staging(output, inside=output.exists())


def writes_whole_files(output: Path) -> bool:
    return isinstance(sink_for(output), WholeFiles)


def locked_sink(sink: Sink) -> Sink:
    """That sink, if a trial shows that its file system can do all that it needs. Otherwise one that needs less."""
    if not isinstance(sink, Staging):
        return sink
    sink.lock()
    try:
        able = abilities_in(sink.folder)
    except BaseException:
        sink.leave()
        raise
    if able.rewrites and able.renames_files and (able.renames_folders or sink.inside):
        return sink
    sink.leave()
    return (
        Staging(sink.output, inside=True) if able.rewrites and able.renames_files else WholeFiles(OnMount(sink.output))
    )


def remove_folder(folder: Path) -> None:
    """Remove a folder of our own, as far as that can be done."""
    if remote := in_bucket(afresh(folder)):
        with suppress(StorageError):
            remote.view.bucket.delete([path.key for path in remote.rglob("*") if path.is_file()])
    else:
        shutil.rmtree(folder, ignore_errors=True)

"""A name that is a path or a hub id, as a place on this machine. An id may end in `@revision`."""

import glob
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.formats import state_dict
from mcore_bridge.formats.files import read_pointer
from mcore_bridge.formats.huggingface import assets, cache, unfetched
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE, read_index
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.paths import absolute
from mcore_bridge.formats.torch_dist.folders import RELEASE, TRACKER, iteration_name

_POLL_SECONDS = 0.5
# Told, from any thread, the model's id, the bytes that just came, and the total, which is 0 if it is unknown.
download_watcher: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("download_watcher", default=None)


def is_hub_id(name: str) -> bool:
    """A mistyped path below a folder that exists is not taken for an id."""
    return (
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name, re.ASCII) is not None
        and not os.path.lexists(name.partition("/")[0])
        and not name.endswith((".safetensors", *state_dict.SUFFIXES))
    )


def split_revision(name: str) -> tuple[str, str | None]:
    repo_id, _, revision = name.partition("@") if is_hub_id(name) else (name, "", "")
    return repo_id, revision or None


def at_revision(name: str, revision: object) -> str:
    """The id at that revision, if one is given. A path has none, and stays as it is."""
    if not (revision and is_hub_id(name)):
        return name
    if not is_hub_id(pinned := f"{split_revision(name)[0]}@{revision}"):
        raise BridgeError(f"{revision!r} is not the name of a branch, a tag or a commit of {name}.")
    return pinned


def locate(name: str, *, weights: bool) -> Path:
    """The local path of a model.

    Downloads what is needed of a hub model: the weights only if asked, and in one format.
    """
    if not is_hub_id(name):
        path = absolute(name)
        if not path.exists():
            raise BridgeError(f"{path} does not exist. Give a checkpoint's folder or file, or a hub id.")
        return path
    folder = unfetched.as_announced(_small_files(Path(name)))
    if not weights:
        return folder
    for index, single in ((INDEX, SINGLE_FILE), (state_dict.BIN_INDEX, state_dict.BIN_FILE)):
        shards = set(read_index(folder / index).values()) if (folder / index).exists() else set()
        folder = download_weights(folder, [*map(glob.escape, sorted({single, *shards})), assets.OUTSIDE_MODEL])
        if shards or (folder / single).exists():
            return folder
    if (folder / TRACKER).exists():
        last = read_pointer(folder / TRACKER)
        folder = download_weights(folder, [f"{iteration_name(int(last)) if last.isdecimal() else RELEASE}/*"])
    return folder


@parsed_once  # A branch is resolved once a job. All else is then fetched from that commit, whatever is pushed.
def _small_files(name: Path) -> Path:
    folder = _snapshot(*split_revision(name.as_posix()), allow_patterns=list(assets.PATTERNS), ignore_patterns=["*/*"])
    _download(folder, [f"{glob.escape(name)}/*" for name in assets.subfolders_needed(folder)])
    return folder


def download_weights(snapshot: Path, patterns: Sequence[str]) -> Path:
    """The snapshot with these files too: downloaded, or only announced if the job does no more than look at them."""
    if not unfetched.announce(snapshot, patterns):
        _download(snapshot, patterns)
    return unfetched.as_announced(snapshot)


def _download(snapshot: Path, patterns: Sequence[str]) -> None:
    """Add files to a snapshot, from its own commit. The hub's `*` also matches a slash."""
    published = cache.published_files(snapshot)
    if published is not None and not any(fnmatchcase(name, pattern) for name in published for pattern in patterns):
        return  # The hub's library would warn.
    with _watched(snapshot, patterns):
        _snapshot(cache.repository_of(snapshot), snapshot.name, allow_patterns=list(patterns))


def _snapshot(repo_id: str, revision: str | None, **patterns: Any) -> Path:
    from huggingface_hub import errors, snapshot_download  # Its import costs more than a small conversion.

    try:
        return Path(snapshot_download(repo_id, revision=revision, tqdm_class=_bar_class(), **patterns))
    except errors.GatedRepoError:
        raise BridgeError(
            f"{repo_id} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise BridgeError(
            f"{repo_id} is neither a path on this machine nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise BridgeError(f"{repo_id} has no revision {revision}. Name a branch, a tag or a commit of it.") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        # Offline, the cache may lack a file that nobody needs, such as the licence. Any other is missed later.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        name = f"{repo_id} at {revision}" if revision else repo_id
        raise BridgeError(
            f"{name} is not a path on this machine, and it could not be fetched from the hub: {first_line(error)} "
            "Check the name and the connection, or pass a local folder."
        ) from error


def _bar_class() -> type[Any]:
    from huggingface_hub.utils import tqdm

    quiet = {"disable": True} if download_watcher.get() else {"delay": 2, "leave": False}

    class Bar(tqdm):
        """The hub's own, late enough to stay away from cached files, and off where a watcher shows the progress."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | quiet)

    return Bar


@contextmanager
def _watched(snapshot: Path, patterns: Sequence[str]) -> Iterator[None]:
    """Tell the watcher how the cache grows, which holds for any version and transport of the hub's library."""
    watcher, over = download_watcher.get(), threading.Event()
    if watcher is None:
        yield
        return
    repo_id, total, before = (
        cache.repository_of(snapshot),
        cache.bytes_to_fetch(snapshot, patterns),
        cache.size(snapshot),
    )

    def report() -> None:
        told, last = before, False
        while not last:
            last = over.wait(_POLL_SECONDS)
            with suppress(FileNotFoundError):  # A file was just given its final name.
                if (now := cache.size(snapshot)) > told:
                    watcher(repo_id, now - told, total)
                    told = now

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()

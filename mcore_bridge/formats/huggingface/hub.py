"""A name that is a path or a hub id, as a place on this machine."""

import os
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.formats import state_dict
from mcore_bridge.formats.huggingface import assets
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE, read_index
from mcore_bridge.formats.paths import absolute

# Told, from any thread, the model's id, the bytes that just came, and the total that is known so far.
download_watcher: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("download_watcher", default=None)


def is_hub_id(name: str) -> bool:
    """A mistyped path below a folder that exists is not taken for an id."""
    return (
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None
        and not os.path.lexists(name.partition("/")[0])
        and not name.endswith((".safetensors", *state_dict.SUFFIXES))
    )


def locate(name: str, *, weights: bool) -> Path:
    """Downloads what is needed of a hub model: the weights only if asked, and in one format."""
    if not is_hub_id(name):
        path = absolute(name)
        if not path.exists():
            raise BridgeError(f"{path} does not exist. Give a checkpoint's folder or file, or a hub id.")
        return path
    folder = download(name, assets.PATTERNS)
    if weights:
        for index, single in ((INDEX, SINGLE_FILE), (state_dict.BIN_INDEX, state_dict.BIN_FILE)):
            shards = set(read_index(folder / index).values()) if (folder / index).exists() else set()
            folder = download(name, sorted({single, *shards}))
            if shards or (folder / single).exists():
                break
    return folder


def download(repo_id: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # Its import costs more than a small conversion.

    try:
        return Path(snapshot_download(repo_id, allow_patterns=list(patterns), tqdm_class=_bar_class(repo_id)))
    except errors.GatedRepoError:
        raise BridgeError(
            f"{repo_id} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise BridgeError(
            f"{repo_id} is neither a path on this machine nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        # Offline, the cache may lack a file that nobody needed, such as the licence. A missing shard is found later.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        cause = first_line(error)
        raise BridgeError(
            f"{repo_id} is not a path on this machine, and it could not be fetched from the hub: {cause} "
            "Check the name and the connection, or pass a local folder."
        ) from error


def _bar_class(repo_id: str) -> type[Any]:
    from huggingface_hub.utils import tqdm

    watcher = download_watcher.get()

    class Bar(tqdm):
        """The hub's own, late enough to stay away from cached files. With a watcher it only passes the bytes on."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # Another bar counts what crosses the network, which compression makes less.
            self._counts_bytes = kwargs.get("unit") == "B" and not str(kwargs.get("name")).endswith("transfer")
            super().__init__(*args, **kwargs | ({"disable": True} if watcher else {"delay": 2, "leave": False}))

        def update(self, n: float | None = 1) -> Any:
            if watcher and self._counts_bytes and n:
                watcher(repo_id, int(n), int(self.total or 0))
            return super().update(n)

    return Bar

"""What a path that a user gave means."""

import os
from pathlib import Path
from typing import cast

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.storage.bucket_path import BucketPath, View, in_bucket
from mcore_bridge.storage.urls import is_url, split_url

PathName = str | os.PathLike[str]
_view_of = parsed_once(View)  # All steps of a job see a bucket in one state.


def require_path(name: PathName, what: str = "A path") -> None:
    """Refuse what is neither a path nor a bucket's URL, and would be taken for a path below the current folder."""
    text = text_of(name)
    if not text.strip() or "\0" in text:
        raise BridgeError(f"{what} is {text!r}, which names nothing. Is a shell variable unset?")
    if is_url(text):
        split_url(text, what)
    elif is_url(text.lstrip()):
        raise BridgeError(f"{what} is a URL with a blank before it. Remove that.")


def require_local(name: PathName, what: str, way_out: str) -> None:
    if is_url(text_of(name)):
        raise BridgeError(f"{what} cannot be written to a bucket. {way_out}")


def text_of(name: PathName) -> str:
    return str(name) if in_bucket(name) else os.fspath(name)


def path_of(name: PathName) -> Path:
    """`Path(name)`, for a name that may be a bucket's URL."""
    if in_bucket(name):
        return cast(Path, name)
    if not is_url(text := os.fspath(name)):
        return Path(text)
    bucket, parts = split_url(text)
    return cast(Path, BucketPath(_view_of(bucket), parts))


def absolute(name: PathName, *, to_be_made: bool = False) -> Path:
    """The same place as an absolute path without `..`.

    A link is followed only where `..` steps out of it, so that a file in the hub's cache stays beside its
    config. In a path that is `to_be_made`, `..` may step out of a missing folder, as it may for `mkdir -p`.
    """
    require_path(name)
    if is_url(text_of(name)):
        return path_of(name)
    root, *parts = Path(os.path.expanduser(name)).absolute().parts
    path = Path(root)
    for part in parts:
        if part != "..":
            path /= part
        elif path.is_dir() or (to_be_made and not os.path.lexists(path)):
            path = (path.resolve() if path.is_symlink() else path).parent
        else:
            raise BridgeError(f"{os.fspath(name)} leads through {path}, which is not a folder. Check the path.")
    return path


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())

"""What a path that a user gave means."""

import os
import re
from pathlib import Path

from mcore_bridge.errors import BridgeError

PathName = str | os.PathLike[str]
# One slash is enough, since `Path` drops the second.
_URL = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)


def require_path(name: PathName, what: str = "A path") -> None:
    """Refuse what is no path of this machine, and would otherwise be taken for one below the current folder."""
    text = os.fspath(name)
    if not text.strip() or "\0" in text:
        raise BridgeError(f"{what} is {text!r}, which names nothing. Is a shell variable unset?")
    if url := _URL.match(text):
        raise BridgeError(
            f"{what} is {text}, a URL, and {url[1]}:// is not supported. Give a path on this machine, such as "
            "that of a copy or a mount; a model on the hub is named owner/name."
        )


def absolute(name: PathName, *, to_be_made: bool = False) -> Path:
    """The same place as an absolute path without `..`.

    A link is followed only where `..` steps out of it, so that a file in the hub's cache stays beside its
    config. In a path that is `to_be_made`, `..` may step out of a missing folder, as it may for `mkdir -p`.
    """
    require_path(name)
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

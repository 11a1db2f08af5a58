"""Temporary folders that last as long as the process."""

import atexit
import os
import shutil
import tempfile
import threading
from pathlib import Path

from mcore_bridge.errors import BridgeError

_FOLDERS: dict[str, Path] = {}
_LOCK = threading.Lock()


def scratch_folder(prefix: str = "mcore-bridge") -> Path:
    """The same folder at each call with this prefix. It is removed when the process that made it exits."""
    if os.sep in prefix:
        raise BridgeError(f"The prefix {prefix!r} is a path. Give a plain name; TMPDIR chooses the place.")
    with _LOCK:
        if prefix not in _FOLDERS or not _FOLDERS[prefix].is_dir():
            _FOLDERS[prefix] = Path(tempfile.mkdtemp(prefix=f"{prefix}-"))
            atexit.register(_remove, _FOLDERS[prefix], os.getpid())
        return _FOLDERS[prefix]


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits the handler, and must not take the folder with it.
        shutil.rmtree(folder, ignore_errors=True)

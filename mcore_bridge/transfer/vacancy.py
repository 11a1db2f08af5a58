"""Whether an output may go into a folder, and what it replaces there. Nothing here writes."""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from mcore_bridge.errors import BridgeError, StorageError, some_of
from mcore_bridge.formats import contents
from mcore_bridge.formats.contents import Replacement
from mcore_bridge.formats.files import read_pointer
from mcore_bridge.formats.huggingface import cache
from mcore_bridge.formats.huggingface.assets import matches
from mcore_bridge.formats.manifest import MANIFEST, Checksums, listed_files
from mcore_bridge.formats.output import Output
from mcore_bridge.formats.paths import nearest_folder
from mcore_bridge.formats.torch_dist.folders import METADATA, RELEASE, TRACKER, root_of
from mcore_bridge.formats.torch_dist.reader import open_torch_dist
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.transfer.checksums import has_checksum
from mcore_bridge.transfer.sink import STAGING, is_sealed, is_unfinished

_BLOCK_BYTES = 4096  # what even the smallest file takes
_MAX_LINKS = 40  # as in Linux
_OPTIMIZER = re.compile(r"optimizer|opt_param_scheduler")


def require_vacant(folder: Path, exist_ok: bool) -> None:
    """The quick part of `survey`. It lets a folder pass in which a killed run may only have to be finished."""
    require_empty(folder, exist_ok or is_sealed(folder) or is_unfinished(folder))


def require_empty(folder: Path, exist_ok: bool, own: Collection[str] = ()) -> None:
    """`own` are the files of an unfinished run, which count as absent."""
    nearest = _nearest_in_bucket(folder) if in_bucket(folder) else next(filter(_is_there, (folder, *folder.parents)))
    if nearest and not nearest.is_dir():
        raise FileExistsError(f"{nearest} exists and is not a folder. Choose another output.")
    if exist_ok or nearest != folder:
        return
    # A freshly made volume has lost+found.
    entries = (path for path in sorted(folder.iterdir()) if path.name not in (STAGING, "lost+found"))
    if present := [path.name for path in entries if not _is_all_own(path, folder, own)]:
        if signs := _signs_of_training(folder, _telling_files(folder).difference(own), _written(folder, own), own):
            raise FileExistsError(contents.training_refusal(folder, signs))
        raise FileExistsError(
            f"{folder} already exists and holds {some_of(present, 3)}. "
            "Choose another output, or pass --exist_ok to write into it."
        )


def _nearest_in_bucket(folder: Path) -> Path | None:
    """Nothing above it can be in its way. And a policy for `folder/*` denies the look at an object `folder`."""
    if not folder.is_dir():
        with suppress(StorageError):
            return folder if folder.is_file() else None
        return None
    return folder


def _is_there(path: Path) -> bool:
    return path.exists() if in_bucket(path) else os.path.lexists(path)


def _is_all_own(path: Path, folder: Path, own: Collection[str]) -> bool:
    if not (own and path.is_dir()):
        return path.name in own
    return all(file.is_dir() or file.relative_to(folder).as_posix() in own for file in path.rglob("*"))


def _written(folder: Path, own: Collection[str]) -> Checksums:
    return {} if MANIFEST in own else listed_files(folder)


def survey(folder: Path, output: Output, inputs: Collection[Path], own: Collection[str] = ()) -> Replacement:
    """What the output would replace. Raises unless all of that can be done, and none of it harms an input."""
    require_apart(folder, inputs, "output")
    new = [MANIFEST, *(file.name for file in output.all_files)]
    written = _written(folder, own)
    present = _telling_files(folder, output.replaces).difference(own)
    if present and not written and cache.is_snapshot(folder):
        raise BridgeError(f"{folder} is a download in the hub's cache, which is never changed. Choose another output.")
    present |= {name for name in (*new, *written) if name not in own and _is_file_or_link(folder / name)}
    if signs := _signs_of_training(folder, present, written, own):
        raise BridgeError(contents.training_refusal(folder, signs))
    # A small file that the user has edited is no longer ours to delete.
    weights = {name for kind in contents.KINDS for name in kind.files_in(written)}
    spent = {
        name
        for name in present.difference(new)
        if name in weights or matches(name, output.replaces) or has_checksum(folder / name, written.get(name))
    }
    replacement = contents.plan_replacement(folder, present, new, spent)
    copied = [file.copy_of for file in output.all_files if file.copy_of]
    _require_changeable(folder, [*new, *replacement.removed], [*inputs, *copied])
    return replacement


def _is_file_or_link(path: Path) -> bool:
    return _is_there(path) and not path.is_dir()


def _telling_files(folder: Path, more: Iterable[str] = ()) -> set[str]:
    """The names that tell what a folder holds: files, and saves that are folders, such as `iter_500.pth`."""
    if not folder.is_dir():
        return set()
    patterns = (*contents.TELLING, *more)
    found = {path for pattern in patterns if "/" in pattern for path in folder.glob(pattern)}
    found |= {path for path in folder.iterdir() if matches(path.name, patterns)}
    names = {path.relative_to(folder).as_posix(): path for path in found}
    return {name for name, path in names.items() if not path.is_dir() or contents.signs_of_training([name])}


def _signs_of_training(folder: Path, present: Collection[str], written: Checksums, own: Collection[str]) -> list[str]:
    signs = contents.signs_of_training(present)
    # All that tells a Trainer's save without optimizer state from a plain model.
    if (folder / contents.TRAINER_STATE).is_file() and contents.TRAINER_STATE not in (*written, *own):
        signs.append(contents.TRAINER_STATE)
    has_tracker = TRACKER not in own and (folder / TRACKER).is_file()
    if has_tracker and (text := read_pointer(folder / TRACKER)) not in ("", RELEASE):
        signs += [] if text.lstrip("0") in ("", "1") else [f"{TRACKER} says {text[:20]}"]
    for name in () if signs else contents.FIRST_ITERATIONS:
        index = f"{name}/{METADATA}"
        if index in present and not has_checksum(folder / index, written.get(index)):
            with suppress(BridgeError):  # What cannot be opened cannot be resumed either.
                saved = open_torch_dist(folder / name)
                if any(_OPTIMIZER.search(str(key)) for key in (*saved.training_state, *saved.common)):
                    signs.append(f"optimizer state in {name}")
    return signs


def _require_changeable(folder: Path, names: Iterable[str], inputs: Collection[Path]) -> None:
    places, parents = {path for name in inputs for path in _places_of(name)}, set()
    for path in (folder / name for name in names) if folder.is_dir() else ():
        if _unlinked(path) in places:
            raise BridgeError(f"{path} is a file of the source, which is never written to. Choose another output.")
        nearest = next(parent for parent in path.parents if _is_there(parent))
        if path.is_dir() or not nearest.is_dir():
            raise BridgeError(f"Something else is in the way of {path}. Move it, or choose another output.")
        parents.add(nearest)
    if in_bucket(folder):
        return
    parents.add(home := nearest_folder(folder))
    for parent in sorted(parents):
        if not parent.resolve().is_relative_to(home.resolve()):
            raise BridgeError(
                f"{parent} leads to {parent.resolve()}, outside the output, and nothing is changed through such a "
                "link. Remove the link, or choose another output."
            )
        if os.path.ismount(parent) and parent != home:
            raise BridgeError(f"{parent} is a mount point, which files cannot be moved into. Choose another output.")
        require_writable(parent)


def _unlinked(path: Path) -> Path:
    """The same name, in the folder that any links above it lead to."""
    return path if in_bucket(path) else path.parent.resolve() / path.name


def _places_of(path: Path) -> Iterable[Path]:
    """Each link on the way to a file, and the file."""
    for _ in range(_MAX_LINKS):
        path = _unlinked(path)
        yield path
        if not path.is_symlink():
            return
        path = path.parent / os.readlink(path)


def require_writable(path: Path) -> None:
    if not os.access(path, os.W_OK | os.X_OK if path.is_dir() else os.W_OK):
        cause = "is on a read-only file system" if os.statvfs(path).f_flag & os.ST_RDONLY else "is write-protected"
        raise PermissionError(f"{path} {cause}. Make it writable, or choose another place.")


def require_apart(path: Path, inputs: Collection[Path], what: str) -> None:
    """Raises if something written at `path` would be, or become, a part of a folder that an input lies in."""
    folders = {folder.resolve() for file in {file.parent for file in inputs} for folder in (file, root_of(file))}
    for place in {path.resolve(), _unlinked(path)}:
        if place in folders:
            raise BridgeError(f"{path} holds the input's files, and is never written to. Choose another {what}.")
        within = (part for part in (place, *place.parents) if part.parent in folders and is_reserved(part.name))
        if added := next((part for part in within if part == place or not part.is_dir()), None):
            raise BridgeError(
                f"{path} would be taken for a part of the input {added.parent}, because of the name {added.name}. "
                f"Choose another {what}."
            )


def is_reserved(name: str) -> bool:
    """An `iter_0000010-hf` beside the iterations, which is the default output of one, misleads no reader."""
    numbered = name.startswith("iter_") and not Path(name).suffix
    return bool(contents.iteration_of(name)) if numbered else matches(name, contents.RESERVED)


def require_room(folder: Path, output: Output, staged_bytes: int) -> None:
    needed = sum(file.size + -file.size % _BLOCK_BYTES for file in output.all_files) - staged_bytes
    if (free := free_bytes(folder)) is not None and needed > free:
        raise OSError(
            f"{folder} needs {needed:,} more bytes, and its disk has {free:,} free. "
            "Free some space, or choose another output."
        )


def free_bytes(path: Path) -> int | None:
    """The free room on a path's disk. None for a bucket, and on a file system that does not tell."""
    if in_bucket(path):
        return None
    usage = shutil.disk_usage(nearest_folder(path))
    return usage.free if usage.total else None

"""Adds iterations to a run's folder, so that its tracker always names one that is whole.

An iteration is first written under a hidden name. A draft of the tracker then records the decision, and from then on
any later save or load completes the renames.
"""

import shutil
from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import contents
from mcore_bridge.formats.files import read_pointer
from mcore_bridge.formats.manifest import MANIFEST
from mcore_bridge.formats.torch_dist import folders
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mounts import abilities_in, sync

_NEW, _OLD, _DRAFT = ".mcore-bridge-new", ".mcore-bridge-old", f".{folders.TRACKER}.next"


def _number_of(folder: Path) -> int:
    """0 for a copy under another name."""
    return int(digits) if (digits := folder.name.removeprefix("iter_")).isdecimal() else 0


def newest(run: Path) -> Path | None:
    """The iteration to resume from. None if nothing was saved yet."""
    settle(run)
    if folders.is_iteration(run) or folders.is_root(run):
        return folders.iteration_folder(run)
    _refuse_models(run)
    return None


def later_than(iteration: Path) -> list[str]:
    others = folders.iterations(folders.root_of(iteration))
    return [other.name for other in others if _number_of(other) > _number_of(iteration)]


def _refuse_models(run: Path) -> None:
    names = sorted(path.name for path in run.iterdir()) if run.exists() else []
    if held := [name for kind in contents.KINDS for name in kind.files_in(names) if name != folders.TRACKER]:
        raise BridgeError(
            f"{run} holds a model ({some_of(held, 3)}), not a run's iterations. load_weights loads it; give the run "
            "a folder of its own."
        )


def make_room(run: Path, number: int, exist_ok: bool) -> Path:
    """The folder to write the iteration into, which does not exist."""
    if run.exists() and not run.is_dir():
        raise FileExistsError(f"{run} exists and is not a folder. Choose another for the run.")
    settle(run)
    if (run / MANIFEST).exists() or folders.is_iteration(run):
        raise BridgeError(f"{run} is one checkpoint, not a run's folder. Give the run a folder of its own.")
    _refuse_models(run)
    name, tracker = folders.iteration_name(number), run / folders.TRACKER
    reached = read_pointer(tracker) if tracker.exists() else ""
    if (run / name).is_symlink():
        raise BridgeError(f"{run / name} is a link, and nothing is replaced through one. Remove it.")
    if not exist_ok and ((run / name).exists() or (reached.isdecimal() and int(reached) > number)):
        problem = f"has {name} already" if (run / name).exists() else f"has reached iteration {int(reached)}"
        raise FileExistsError(
            f"{run} {problem}. Resume it with load_checkpoint, choose another folder, or pass exist_ok=True to "
            f"make this save its iteration {number}."
        )
    shutil.rmtree(run / _NEW, ignore_errors=True)  # A save that was killed before its decision.
    able = abilities_in(run / _NEW)
    shutil.rmtree(run / _NEW, ignore_errors=True)
    if not (able.renames_files and able.renames_folders):
        raise BridgeError(
            f"{run} is on a mount that cannot rename folders, by which an iteration appears whole. Keep the run on a "
            "disk or a network's file system. save_weights can write here."
        )
    return run / _NEW


def publish(run: Path, number: int) -> None:
    draft = run / _NEW / _DRAFT
    draft.write_text(str(number))
    sync(draft)
    draft.replace(run / _DRAFT)
    sync(run)
    settle(run)


def settle(run: Path) -> None:
    """Complete the renames that a save has decided on."""
    if in_bucket(run) or not (run / _DRAFT).exists():
        return
    iteration = run / folders.iteration_name(int(read_pointer(run / _DRAFT)))
    if (run / _NEW).exists():
        if iteration.exists():
            shutil.rmtree(run / _OLD, ignore_errors=True)
            iteration.rename(run / _OLD)
        (run / _NEW).rename(iteration)
        sync(run)
    (run / _DRAFT).replace(run / folders.TRACKER)
    sync(run)
    shutil.rmtree(run / _OLD, ignore_errors=True)

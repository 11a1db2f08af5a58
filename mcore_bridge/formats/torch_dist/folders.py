"""Megatron's folders: a root with a tracker, and one folder per iteration."""

from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import read_pointer

TRACKER = "latest_checkpointed_iteration.txt"
METADATA = ".metadata"
BACKENDS = "metadata.json"
COMMON = "common.pt"
RELEASE = "release"


def iteration_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def keeps_only_args(root: Path) -> bool:
    """Whether a root's weights are the safetensors beside its tracker. ms-swift then saves only `common.pt`."""
    saved = {path.name for folder in iterations(root) for path in folder.iterdir()} if is_root(root) else set()
    return saved == {COMMON} and any(root.glob("*.safetensors"))


def is_root(path: Path) -> bool:
    """Whether a folder is the root of Megatron's iterations.

    verl keeps a tracker too, but for folders of its own kind.
    """
    return bool(iterations(path)) or ((path / TRACKER).exists() and not any(path.glob("global_step_[0-9]*")))


def is_iteration(path: Path) -> bool:
    return (path / METADATA).exists() or (path / COMMON).exists() or any(path.glob("*.distcp"))


def root_of(path: Path) -> Path:
    """Where the files that describe all iterations are. A lone iteration folder is its own root."""
    if path.name != RELEASE and not path.name.startswith("iter_"):
        return path
    model_of_its_own = is_root(path) or (any(path.glob("*.safetensors")) and not _holds_a_save(path))
    return path if model_of_its_own else path.parent


def iteration_folder(path: Path) -> Path:
    """The iteration that a root's tracker names, or `path` itself if that is one."""
    if is_iteration(path) or not is_root(path):
        return path
    tracker, present = path / TRACKER, iterations(path)
    way_out = f"Name an iteration's folder instead: {some_of(p.name for p in present) or 'there is none'}."
    if not tracker.exists():
        if len(present) == 1:
            return present[0]
        raise BridgeError(f"{path} has no {TRACKER} to tell which iteration is complete. {way_out}")
    text = read_pointer(tracker)[:64]
    if text != RELEASE and not (text.isascii() and text.isdigit()):
        raise BridgeError(f"{tracker} holds {text!r}, not an iteration number or `release`. {way_out}")
    folder = path / (text if text == RELEASE else iteration_name(int(text)))
    if not folder.is_dir():
        raise BridgeError(f"{tracker} names {folder.name}, which does not exist. {way_out}")
    return folder


def _holds_a_save(path: Path) -> bool:
    return is_iteration(path) or any(path.glob("mp_rank_*/"))


def iterations(root: Path) -> list[Path]:
    """Megatron's iteration folders, without others that only have such a name, as mmengine's `iter_500.pth`."""
    numbered = (path for path in root.glob("iter_[0-9]*") if not path.suffix)
    return sorted(path for path in (*numbered, root / RELEASE) if path.is_dir() and _holds_a_save(path))

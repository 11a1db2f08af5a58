"""DeepSpeed's and mmengine's folders: a root that names its last save, and one folder per save."""

import re
from pathlib import Path, PureWindowsPath

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import read_pointer

# DeepSpeed's holds a folder's name, and mmengine's a path on the machine that trained.
POINTERS = ("latest", "last_checkpoint", "latest_universal")
UNPARTITIONED_MODEL = "mp_rank_00_model_states.pt"

_STATES = "*mp_rank_*_states.pt"
_RANK_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_(model|optim)_states\.pt")
_MODEL_PARALLEL = re.compile(r"(layer_|expp_rank_).*_states\.pt|.*mp_rank_(?!00_)\d+_\w+_states\.pt")


def is_checkpoint(path: Path) -> bool:
    """A root, a save's folder or one of its files."""
    if not path.is_dir():
        return path.match(_STATES)
    return is_save(path) or _pointer(path) is not None or bool(_saves(path))


def last_save(path: Path) -> Path:
    """A save's folder, or the single file that mmengine writes when it leaves the optimizer out."""
    if not path.is_dir():
        return path.parent
    if is_save(path):
        return path
    present, pointer = _saves(path), _pointer(path)
    way_out = f"Name a save instead: {some_of(save.name for save in present) or 'it has no ZeRO folder'}."
    if pointer is None:
        if len(present) == 1:
            return present[0]
        raise BridgeError(f"{path} has no `latest` file to tell which save is the last. {way_out}")
    text = read_pointer(pointer)
    name = PureWindowsPath(text).name  # which splits at either kind of slash
    if name in ("", "..") or not name.isprintable() or len(name) > 255 or not (path / name).exists():
        raise BridgeError(f"{pointer} names {text[:200]!r}, which is not in {path}. {way_out}")
    return path / name


def rank_files(folder: Path, kind: str) -> dict[int, Path]:
    """The `model` or `optim` files that are there, by their rank."""
    files: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        if _MODEL_PARALLEL.fullmatch(path.name):
            raise BridgeError(
                f"{path} belongs to a run with DeepSpeed's tensor, pipeline or expert parallelism, and only "
                "ZeRO's data parallelism can be read. Save the whole model's state dict from the training code."
            )
        match = _RANK_FILE.fullmatch(path.name)
        if match and match[2] == kind and files.setdefault(int(match[1]), path) != path:
            raise BridgeError(f"{path} and {files[int(match[1])].name} are of different runs. Move the stale one away.")
    return files


def every_rank(folder: Path, kind: str, world: int) -> list[Path]:
    files = rank_files(folder, kind)
    if surplus := [path for rank, path in files.items() if rank >= world]:
        raise BridgeError(
            f"{surplus[0]} is not of this save, which had {world} rank(s). Move the files of the other run away."
        )
    if len(files) < world:
        rank = next(rank for rank in range(world) if rank not in files)
        bf16 = "bf16_" if any(path.name.startswith("bf16_") for path in files.values()) else ""
        raise BridgeError(
            f"{folder / f'{bf16}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt'} is missing: {len(files)} of "
            f"{world} ranks are there. Gather the files of every node into this folder, or use another save."
        )
    return [files[rank] for rank in range(world)]


def is_save(path: Path) -> bool:
    return any(path.glob(_STATES))


def _saves(root: Path) -> list[Path]:
    return sorted({file.parent for file in root.glob(f"*/{_STATES}")})


def _pointer(root: Path) -> Path | None:
    return next((root / name for name in POINTERS if (root / name).is_file()), None)

"""Saves a live model with the files that belong to it, and finds the folder that a run was saved in."""

import inspect
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import is_same_file
from mcore_bridge.formats.huggingface.assets import ARGS
from mcore_bridge.formats.paths import absolute, path_of, require_local
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mirror import copy_file

Place = str | os.PathLike[str]

_PREPROCESSOR = "preprocessor_config.json"


def save_checkpoint(
    model: Any,
    processor: Any,
    output_dir: Place,
    safe_serialization: bool = True,
    max_shard_size: int | str = "5GB",
    model_dirs: Place | Iterable[Place | None] | None = None,
    additional_saved_files: Place | Iterable[Place] | None = None,
) -> None:
    """Save the model and the processor, either of which may be None, and then copy files from the sources.

    The sources are `model_dirs`, then the folder that the model was loaded from.
    """
    require_local(output_dir, "A model that transformers saves", "Give a folder on a disk.")
    output = absolute(output_dir, to_be_made=True)
    names = [relative_name(name) for name in _listed(additional_saved_files)]
    loaded_from = [getattr(model, attribute, None) for attribute in ("model_dir", "name_or_path")]
    sources = [path_of(folder) for folder in _listed(model_dirs) + [f for f in loaded_from if f]]
    output.mkdir(parents=True, exist_ok=True)
    if model is not None:
        _save_model(model, output, safe_serialization, max_shard_size)
    if processor is not None:
        processor.save_pretrained(str(output))
    for name in dict.fromkeys([*names, _PREPROCESSOR, ARGS]):
        source = first_with(name, sources)
        if source is None and name in names:
            # Not an error, which would end a training run over a side file.
            warnings.warn(f"{name} was not saved to {output}: no source folder has it.", stacklevel=2)
        if source is None or (name == ARGS and (output / ARGS).exists()):
            continue
        for relative, path in files_under(source, name).items():
            _copy(path, output / relative)


def get_ckpt_dir(model_dir: Place | None, adapter_dirs: Place | Iterable[Place | None] | None = None) -> Any:
    """The first folder with an `args.json`, adapters first, as it was given. None if there is none."""
    folders = _listed(adapter_dirs) + _listed(model_dir)
    return next((folder for folder in folders if (path_of(folder) / ARGS).is_file()), None)


def relative_name(name: Place) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise BridgeError(f"additional_saved_files has {os.fspath(name)!r}. Give names inside the source's folder.")
    return path.as_posix()


def first_with(name: str, folders: Sequence[Path]) -> Path | None:
    return next((folder for folder in folders if (folder / name).exists()), None)


def files_under(folder: Path, name: str) -> dict[str, Path]:
    """The file `name`, or all the files below it, by their names relative to `folder`."""
    start = folder / name
    if in_bucket(start):
        below = [path for path in start.rglob("*") if path.is_file()]
    else:
        below = [Path(parent, file) for parent, _, files in os.walk(start, followlinks=True) for file in files]
    return {path.relative_to(folder).as_posix(): path for path in (sorted(below) if start.is_dir() else [start])}


def _listed(places: Any) -> list[Any]:
    return [place for place in ([places] if isinstance(places, str | os.PathLike) else places or ()) if place]


def _save_model(model: Any, output: Path, safe_serialization: bool, max_shard_size: int | str) -> None:
    """Call the model's own saver.

    transformers, peft and sentence-transformers each take other options, and so do their versions.
    """
    parameters = inspect.signature(model.save_pretrained).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    options = {"safe_serialization": safe_serialization, "max_shard_size": max_shard_size}
    model.save_pretrained(str(output), **{k: v for k, v in options.items() if takes_any or k in parameters})
    if not safe_serialization and not any(output.rglob("*.bin")):
        warnings.warn(
            f"safe_serialization=False had no effect: this {type(model).__name__} saves only safetensors.", stacklevel=3
        )


def _copy(source: Path, target: Path) -> None:
    if target.exists() and is_same_file(target, source):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # It may be a link into the hub's cache, which must not be written through.
    copy_file(source, target)

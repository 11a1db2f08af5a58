"""`args.json`: the settings that a checkpoint was made with. ms-swift keeps the same file."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints.layouts import record_folders
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of, json_bytes, read_json
from mcore_bridge.formats.huggingface.assets import ARGS
from mcore_bridge.formats.output import OutputFile

FORMAT_VERSION = 1
_VERSION_KEY = "mcore_bridge_format_version"
BASE_SAMPLE = "mcore_bridge_base_sample"

# What a conversion takes over from its source, and each setting's types.
INHERITED: dict[str, tuple[type, ...]] = {
    "model": (str,),
    "tuner_type": (str,),
    "target_modules": (list, str),
    "target_regex": (str,),
    "modules_to_save": (list,),
    "lora_rank": (int,),
    "lora_alpha": (int, float),
    "lora_dropout": (int, float),
    "lora_bias": (str,),
    "lora_dtype": (str,),
    "use_rslora": (bool,),
    "task_type": (str,),
    "num_labels": (int,),
    "problem_type": (str,),
}
# These belong to one run. In a later file they would redirect a job, or apply an adapter twice.
_OF_ONE_RUN = (
    *("to_mcore", "to_hf", "output_dir", "exist_ok", "mcore_model", "adapters", "mcore_adapter", "merge_lora"),
    BASE_SAMPLE,
)


def path_for(checkpoint: Path) -> Path | None:
    folder = folder_of(checkpoint)
    return next((place / ARGS for place in record_folders(folder) if (place / ARGS).is_file()), None)


def read(checkpoint: Path) -> dict[str, Any]:
    path = path_for(checkpoint)
    if path is None:
        return {}
    settings = read_json(path)
    if settings.get(_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise BridgeError(
            f"{path} has format version {settings[_VERSION_KEY]!r}, and this release reads {FORMAT_VERSION}. "
            "Upgrade mcore-bridge."
        )
    return settings


def inheritable(checkpoint: Path) -> dict[str, Any]:
    settings = {key: value for key, value in read(checkpoint).items() if key in INHERITED and value not in (None, "")}
    for key, value in settings.items():
        if type(value) not in INHERITED[key]:
            kinds = " or ".join(kind.__name__ for kind in INHERITED[key])
            raise BridgeError(f"{path_for(checkpoint)}: {key} is {value!r}, but it must be of type {kinds}.")
    return settings


def lay_out(earlier: Mapping[str, Any], settings: Mapping[str, Any], keep: Collection[str] = ()) -> OutputFile:
    """The output's args.json.

    `earlier` is the source's file, whose other settings, such as the chat template's name, still hold.
    """
    merged = {**earlier, **{key: value for key, value in settings.items() if value is not None}}
    kept = {key: value for key, value in merged.items() if key not in _OF_ONE_RUN or key in keep}
    return OutputFile.holding(ARGS, json_bytes({_VERSION_KEY: FORMAT_VERSION, **kept}))

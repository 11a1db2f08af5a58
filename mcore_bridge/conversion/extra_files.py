"""What `--additional_saved_files` and `--stop_words` add to the files that travel with the weights."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.formats.contents import PEFT
from mcore_bridge.formats.files import folder_of, json_bytes, parse_json, require_file
from mcore_bridge.formats.huggingface.asset_copies import copy_asset
from mcore_bridge.formats.huggingface.assets import ARGS, CONFIG, GENERATION_CONFIG
from mcore_bridge.formats.huggingface.older_tokenizer import loadable_tokenizer
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE
from mcore_bridge.formats.manifest import MANIFEST
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.formats.torch_dist.folders import TRACKER, root_of
from mcore_bridge.training.generation import add_stop_words
from mcore_bridge.training.saving import files_under, first_with, relative_name

# A copy under one of these names would overwrite the new weights, or be loaded instead of them.
_OF_THE_WEIGHTS = (SINGLE_FILE, "model-*-of-*.safetensors", INDEX, MANIFEST, TRACKER, "iter_*/*", "outside_model/*")
# Once a generation config exists, transformers no longer takes these from config.json.
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def with_extras(
    companions: list[OutputFile],
    source: Checkpoint,
    adapter_folders: Sequence[Path],
    additional_saved_files: Sequence[str],
    stop_words: Sequence[str],
) -> list[OutputFile]:
    files = {file.name: file for file in companions}
    for name in additional_saved_files:
        for relative, path in _find(relative_name(name), source, adapter_folders).items():
            if relative not in (CONFIG, ARGS):  # Those are always written, and describe the output.
                require_file(path)
                files[relative] = copy_asset(relative, path)
    if stop_words:
        files[GENERATION_CONFIG] = _generation_config(files.get(GENERATION_CONFIG), source, stop_words)
    return list(files.values())


def _find(name: str, source: Checkpoint, adapter_folders: Sequence[Path]) -> dict[str, Path]:
    own = folder_of(source.path)
    config = source.description.assets.get(CONFIG)
    folders = list(dict.fromkeys([own, root_of(own), *([config.parent] if config else []), *adapter_folders]))
    folder = first_with(name, folders)
    if folder is None:
        places = " or ".join(map(str, folders))
        raise BridgeError(f"additional_saved_files names {name}, which is not in {places}. Check the name.")
    found = files_under(folder, name)
    for relative in found:
        if any(fnmatchcase(relative, pattern) for pattern in _OF_THE_WEIGHTS):
            raise BridgeError(f"additional_saved_files names {relative}, which the output has its own of. Remove it.")
    if folder in adapter_folders and PEFT.files_in([name]):
        raise BridgeError(
            f"additional_saved_files names {name}, of an adapter that is merged. Beside the merge, a loader would "
            "apply that adapter again. Remove it."
        )
    return found


def _generation_config(present: OutputFile | None, source: Checkpoint, stop_words: Sequence[str]) -> OutputFile:
    description = source.description
    if description.tokenizer_folder is None:
        raise BridgeError(f"stop_words needs a tokenizer, and {source.path} has none. Pass a --model that has one.")
    from transformers import AutoTokenizer  # Only stop words need it.

    try:
        with loadable_tokenizer(description.tokenizer_folder) as view:
            tokenizer = AutoTokenizer.from_pretrained(view, trust_remote_code=False)
    except Exception as error:  # Each tokenizer's class fails in its own way.
        cause = first_line(error)
        raise BridgeError(f"stop_words needs the tokenizer in {description.tokenizer_folder}: {cause}") from error
    special = {key: description.config[key] for key in _SPECIAL_TOKENS if description.config.get(key) is not None}
    settings = parse_json(present.in_memory().content, GENERATION_CONFIG) if present else dict(special)
    if settings.get("eos_token_id") is None and "eos_token_id" in special:
        settings["eos_token_id"] = special["eos_token_id"]
    # This would let transformers rebuild the settings from config.json, without the new ids.
    settings.pop("_from_model_config", None)
    for word in add_stop_words(settings, stop_words, tokenizer):
        source.account.warnings.append(f"The stop word {word!r} is not a single token, so it is not among the EOS ids.")
    return OutputFile.holding(GENERATION_CONFIG, json_bytes(settings))

"""Which files travel with the weights: tokenizer, chat templates, processors and remote code."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import decode_text, read_json
from mcore_bridge.formats.huggingface import cache
from mcore_bridge.formats.manifest import MANIFEST, listed_files
from mcore_bridge.formats.torch_dist.folders import is_root

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ARGS = "args.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OUTSIDE_MODEL = "outside_model/tensors.safetensors"
TOKENIZER_CONFIG, FAST_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
# transformers needs these only where there is no tokenizer.json.
VOCABULARIES = ("*.model", "*.tiktoken", "*.tokenizer", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")
TOKENIZER = (
    *("tokenizer*", *VOCABULARIES, "added_tokens.json", "special_tokens_map.json"),
    *("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
# What a loader reads beside the weights.
LOADED = (CONFIG, GENERATION_CONFIG, "*processor_config.json", *TOKENIZER)
_LICENCES = ("LICENSE*", "NOTICE*")
PATTERNS = (*LOADED, *_LICENCES, "*.json", "*.py", "*.txt")
# These describe one particular copy of the weights, or the trainer's progress.
_BOOKKEEPING = (
    *(".*", "*.index.json", ARGS, MANIFEST, ADAPTER_CONFIG, "metadata.json", "latest_*.txt", "progress.txt"),
    *("trainer_state.json", "*_results.json", "zero_to_*.py"),
)
_LOGS = ("log[._s-]*", "logging*", "*[._-]log[._s-]*", "std[oe][ur][tr]*", "nohup*", "slurm*", "wandb*")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a relative name matches a pattern. As in `Path.glob`, `*` does not cross folders."""
    depth = name.count("/")
    return any(pattern.count("/") == depth and fnmatchcase(name, pattern) for pattern in patterns)


def find_assets(folder: Path) -> dict[str, Path]:
    """The small files of a model, by their names relative to its folder; `config.json` is among them.

    So is a file that a loader needs and that is not there to be read, for whoever copies it to refuse.
    """
    names = _candidates(folder)
    needed = [name for name in names if matches(name, LOADED)]
    others = [name for name in names if not matches(name, (*LOADED, *_LOGS)) and (folder / name).is_file()]
    if is_root(folder):  # A trainer works here, so a script or a text is more likely the run's than the model's.
        vouched = (*_LICENCES, *(["*.py"] if _names_code(folder) else []))
        written = listed_files(folder)
        others = [name for name in others if name in written or matches(name, vouched)]
    return {
        name: folder / name
        for name in sorted({*needed, *others, *_referred_to(folder, others), *_never_fetched(folder)})
    }


def _candidates(folder: Path) -> list[str]:
    paths = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
    names = (path.relative_to(folder).as_posix() for path in paths if not path.is_dir())
    return sorted(n for n in names if matches(n, PATTERNS) and not matches(os.path.basename(n), _BOOKKEEPING))


def subfolders_needed(folder: Path) -> list[str]:
    """Those that a copy of the folder's small files is not whole without."""
    names = [name for name in _candidates(folder) if (folder / name).is_file()]
    return ["additional_chat_templates", *_subfolders_named_in(folder, names)]


def _subfolders_named_in(folder: Path, names: Iterable[str]) -> list[str]:
    """The subfolders that these files refer to: sentence-transformers' modules, and the packages of remote code."""
    patterns = {"modules.json": r'"path"\s*:\s*"([\w-][\w.-]*)"', "*.py": r"(?m)^\s*from \.(\w+)"}
    texts = ((pattern, folder / name) for name in names for kind, pattern in patterns.items() if matches(name, [kind]))
    return [
        found for pattern, path in texts for found in re.findall(pattern, decode_text(path.read_bytes(), "replace"))
    ]


def _referred_to(folder: Path, names: Iterable[str]) -> list[str]:
    files = (path for name in _subfolders_named_in(folder, names) for path in (folder / name).rglob("*"))
    return [path.relative_to(folder).as_posix() for path in files if path.is_file() and "__pycache__" not in path.parts]


def _names_code(folder: Path) -> bool:
    with suppress(BridgeError):  # Whoever uses a damaged config reports it.
        return any("auto_map" in read_json(path) for path in folder.glob("*config.json"))
    return False


def _never_fetched(folder: Path) -> list[str]:
    published = cache.published_files(folder) or ()
    spare = VOCABULARIES if FAST_TOKENIZER in published else ()
    return [name for name in published if matches(name, LOADED) and not matches(name, spare)]

"""The files that travel with the weights: tokenizer, chat templates, processors and remote code."""

from fnmatch import fnmatch
from pathlib import Path

CONFIG = "config.json"
ARGS = "args.json"
MANIFEST = "mcore_bridge_manifest.json"
APART = "outside_model/tensors.safetensors"

PATTERNS = (
    "*.json",
    "*.jinja",
    "*.model",
    "*.py",
    "*.tiktoken",
    "*.tokenizer",
    "*.txt",
    "tokenizer*",
    "LICENSE*",
    "NOTICE*",
    "additional_chat_templates/*.jinja",
)
# These describe one particular copy of the weights, or the training run.
_LEFT_BEHIND = (
    ".*",
    "*.index.json",
    ARGS,
    MANIFEST,
    "adapter_config.json",
    "metadata.json",
    "latest_*.txt",
    "progress.txt",
    "trainer_state.json",
    "*_results.json",
    "zero_to_*.py",
)


def find_assets(folder: Path) -> dict[str, Path]:
    """By their names relative to the folder; `config.json` is among them."""
    found = {path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()}
    return {
        path.relative_to(folder).as_posix(): path
        for path in sorted(found)
        if not any(fnmatch(path.name, pattern) for pattern in _LEFT_BEHIND)
    }

"""The YAML in which Megatron-Bridge and NeMo 2 keep a run's settings."""

from pathlib import Path
from typing import Any

from mcore_bridge.formats.files import MAX_JSON_VALUES, decode_text, parsing, read_small, require_modest
from mcore_bridge.formats.ledger import parsed_once

FILES = ("run_config.yaml", "model.yaml")
_MAX_BYTES = 10_000_000


@parsed_once
def read_run_config(path: Path) -> dict[str, Any]:
    import yaml  # Only these two trainers need it.

    with parsing(path, "run config"):
        table = yaml.load(decode_text(read_small(path, _MAX_BYTES)), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        require_modest([table], MAX_JSON_VALUES)
        return dict(table or {})


def as_bytes(table: dict[str, Any]) -> bytes:
    import yaml

    return yaml.safe_dump(table, encoding="utf-8")

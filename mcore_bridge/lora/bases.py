"""The base model that an adapter says it was trained on."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcore_bridge.checkpoints.record import Record, read_record
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG
from mcore_bridge.formats.paths import absolute
from mcore_bridge.formats.torch_dist import folders
from mcore_bridge.storage.urls import is_url


class MegatronBase(NamedTuple):
    name: str
    origin: str  # the setting that names it

    @classmethod
    def named_in(cls, record: Record) -> "MegatronBase | None":
        named = {
            "mcore_model in args.json": record.settings.get("mcore_model"),
            f"pretrained_checkpoint in {record.args_origin}": record.args.get("pretrained_checkpoint"),
        }
        return next((cls(name, origin) for origin, name in named.items() if isinstance(name, str) and name), None)

    @property
    def save(self) -> Path | None:
        """The iteration that it stands for today, if this machine has it."""
        with suppress(BridgeError, OSError, ValueError):
            folder = folders.iteration_folder(absolute(self.name))
            return folder if folder.is_dir() else None
        return None

    def is_at(self, place: str | None) -> bool:
        if place is not None and (is_url(self.name) or is_url(place)):
            return self.name.rstrip("/") == place
        return place is not None and os.path.realpath(os.path.expanduser(self.name)) == os.path.realpath(place)


def base_of(folder: Path) -> tuple[str | None, str | None]:
    """The Megatron checkpoint that the adapter was trained on, if any, and the Hugging Face model."""
    is_peft = (folder / ADAPTER_CONFIG).exists()
    record = read_record(folder) if is_peft else read_record(folders.iteration_folder(folder), {})
    base, model = MegatronBase.named_in(record), next((name for name, _ in record.bases), None)
    if not (base or model):
        raise BridgeError(f"{folder} does not name its base model. Pass it with --model or --mcore_model.")
    return base.name if base else None, model

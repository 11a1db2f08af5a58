"""All that a run says of its model, gathered from the files around its weights. `settle` decides what holds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.restating import with_text_settings
from mcore_bridge.architecture.saved_args import describes_model
from mcore_bridge.checkpoints import args_file, layouts
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.checkpoints.megatron_bridge.reading import model_args
from mcore_bridge.checkpoints.side_files import overlaid
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import run_config
from mcore_bridge.formats.files import read_json
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG, LOADED, find_assets, matches
from mcore_bridge.formats.huggingface.hub import at_revision
from mcore_bridge.formats.ledger import Stamp
from mcore_bridge.formats.manifest import listed_files

# Only a trainer leaves these beside a Hugging Face model.
_OF_A_TRAINER = ("trainer_state.json", "training_args.bin")


@dataclass(frozen=True)
class Record:
    weights: Path  # their folder
    folders: Sequence[Path]
    config_folder: Path | None
    side_files: Mapping[str, Path]  # the run's tokenizer, templates and generation config
    args: Mapping[str, Any] = field(default_factory=dict)  # under Megatron-LM's names
    args_origin: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)  # args.json

    @property
    def bases(self) -> Iterator[tuple[str, str]]:
        """The models that the run says it started from, each with who says so."""
        configs = (folder / ADAPTER_CONFIG for folder in self.folders if (folder / ADAPTER_CONFIG).is_file())
        named = [
            (self.settings, "model", "model_revision", "args.json"),
            *((self.args, key, "hf_model_revision", self.args_origin) for key in ("hf_model_id", "hf_checkpoint")),
            *((read_json(path), "base_model_name_or_path", "revision", str(path)) for path in configs),
        ]
        for table, key, revision, origin in named:
            if isinstance(name := table.get(key), str) and name:
                yield at_revision(name, table.get(revision)), origin

    def is_as_we_wrote(self, path: Path) -> bool:
        """Whether a file is unchanged since we wrote it.

        Such a file only tells what a run started from, since a trainer that saves beside it leaves it alone.
        """
        return is_as_we_wrote(path, path.parent)

    def with_rope_of_the_run(self, base: Description) -> Description:
        """The config with the rope that the run used.

        ms-swift stretches the rope by flags, and under LoRA or Megatron keeps that in args.json alone.
        """
        settings = Config(self.settings, f"The args.json of {self.weights}")
        scaling = settings.get("rope_scaling")
        if not scaling or base.model.arch.rope.scaling:
            return base
        scaling = {"type": scaling} if isinstance(scaling, str) else dict(settings.section("rope_scaling").values)
        original = scaling.setdefault("original_max_position_embeddings", base.model.arch.max_positions)
        if "factor" not in scaling and (longest := settings.optional_number("max_model_len")):
            scaling["factor"] = float(max(math.ceil(longest / original), 1))
        if "factor" not in scaling:
            return base
        kind = scaling.pop("type", None)
        text = base.config.get(base.model.family.section or "") or base.config
        table = {**(text.get("rope_scaling") or text.get("rope_parameters") or {}), "rope_type": kind, **scaling}
        table.pop("type", None)
        theta = {"rope_theta": base.model.arch.rope.theta}
        changes: dict[str, Any] = {**theta, "rope_scaling": table, "rope_parameters": table | theta}
        if table["rope_type"] != "dynamic":  # That one starts to stretch at max_position_embeddings.
            changes["max_position_embeddings"] = int(original * scaling["factor"])
        return base.with_config(with_text_settings(base.model.family, base.config, changes))


def is_as_we_wrote(path: Path, output: Path) -> bool:
    """Whether the manifest of `output` lists this file as it is now."""
    written = listed_files(output).get(path.relative_to(output).as_posix())
    return written is not None and path.is_file() and Stamp.of_content(path)[:2] == written


def is_a_trainers(folder: Path) -> bool:
    return any((folder / name).exists() for name in _OF_A_TRAINER)


def read_record(weights: Path, saved_args: Mapping[str, Any] | None = None) -> Record:
    """What a run says about its model.

    `weights` is their folder, and `saved_args` are those that Megatron pickled with them.
    """
    folders = layouts.record_folders(weights)
    args, origin = dict(saved_args or {}), f"the args saved in {weights}"
    yaml = next((f / name for f in folders for name in run_config.FILES if (f / name).is_file()), None)
    if yaml and saved_args is not None and not describes_model(args):
        args, origin = args | model_args(yaml), str(yaml)
    side_files: dict[str, Path] = {}
    # A tokenizer that was saved with this very iteration is newer than one at the root.
    inner = [folder for folder in folders if folder.parent == weights]
    for folder in dict.fromkeys((*_named_tokenizer(args), *(f for f in folders[::-1] if f not in inner), *inner)):
        own = {name: path for name, path in find_assets(folder).items() if name != CONFIG and matches(name, LOADED)}
        side_files = overlaid(side_files, own)
    config_folder = next((folder for folder in folders if (folder / CONFIG).exists()), None)
    return Record(weights, folders, config_folder, side_files, args, origin, args_file.read(weights))


def _named_tokenizer(args: Mapping[str, Any]) -> list[Path]:
    """The folder that Megatron's --tokenizer-model gave, if this machine has it."""
    with suppress(BridgeError, OSError, ValueError):
        name = args.get("tokenizer_model")
        if isinstance(name, str) and Path(name).is_absolute() and Path(name).is_dir():
            return [Path(name)]
    return []

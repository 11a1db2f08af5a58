"""An output as exactly the files that were written, and what else in its folder could take their place."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.sources import HUGGINGFACE_ENTRIES, open_checkpoint
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import path_of
from mcore_bridge.formats.torch_dist.folders import COMMON, METADATA, TRACKER
from mcore_bridge.storage.bucket_path import afresh, in_bucket
from mcore_bridge.storage.mirror import link_or_copy

Opened = TypeVar("Opened")

_AS_ITERATION = (METADATA, COMMON, "*.distcp", "mp_rank_*")
_AS_MEGATRON = (TRACKER, "iter_[0-9]*[0-9]", "release", *_AS_ITERATION)
# Loaders prefer each of these to a file that we write, or take it in addition.
_SIDE_FILES = (
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
)


class Written:
    """The files of one output.

    `view` has only the files that were written to `folder`, so no loader can see another. It is a folder of links,
    or in a bucket the same URL with a shortened listing.
    """

    def __init__(self, folder: Path, names: Collection[str], view: Path) -> None:
        self.folder, self.names, self.view = folder, names, view

    def open(self) -> Checkpoint:
        return self.opened_by(open_checkpoint)

    def opened_by(self, opener: Callable[[str], Opened]) -> Opened:
        try:
            with Ledger().recording():
                _narrowed(path_of(str(self.view)), self.names)
                return opener(str(self.view))
        except BridgeError as error:
            raise BridgeError(str(error).replace(str(self.view), str(self.folder))) from error

    def as_named(self, opened: Checkpoint) -> Checkpoint:
        """`opened` under the paths that the user knows."""
        description = replace(opened.description, origin=str(self.folder / CONFIG))
        return replace(opened, path=self.folder / opened.path.relative_to(self.view), known_description=description)


@contextmanager
def only_written(folder: Path, names: Collection[str]) -> Iterator[Written]:
    if in_bucket(folder):
        yield Written(folder, names, _narrowed(afresh(folder), names))
        return
    with tempfile.TemporaryDirectory() as name:
        view = Path(name).resolve()
        for file in names:
            link_or_copy(folder / file, view / file)
        yield Written(folder, names, view)


def _narrowed(folder: Path, names: Collection[str]) -> Path:
    if remote := in_bucket(folder):
        remote.only(names)
    return folder


def usurpers(folder: Path, names: Collection[str]) -> dict[str, str]:
    """The files beside the written `names` that make a loader take other weights, each with its effect."""
    effects = {ADAPTER_CONFIG: "transformers loads an adapter with it"}
    if TRACKER in names:
        iterations = {name.partition("/")[0] for name in names if name.endswith(f"/{METADATA}")}
        effects |= dict.fromkeys(HUGGINGFACE_ENTRIES, "transformers loads it as the folder's model")
        effects |= dict.fromkeys(_AS_ITERATION, "the folder itself is taken for an iteration")
        effects["latest_train_state.pt"] = "Megatron-Bridge follows it instead of the tracker"
        for iteration in iterations:
            effects[f"{iteration}/{CONFIG}"] = "it is taken as the checkpoint's config"
            effects[f"{iteration}/mp_rank_*"] = "the iteration is taken for a legacy checkpoint"
    else:
        effects |= dict.fromkeys(_AS_MEGATRON, "the folder is taken for a Megatron checkpoint")
        rivals = [SINGLE_FILE] if INDEX in names else HUGGINGFACE_ENTRIES
        effects |= dict.fromkeys(rivals, "transformers loads it as the folder's model")
    return {name: effect for pattern, effect in effects.items() for name in _added(folder, names, pattern)}


def added_side_files(folder: Path, names: Collection[str]) -> list[str]:
    """Those that change how the model's text is tokenised or generated."""
    return [name for pattern in _SIDE_FILES for name in _added(folder, names, pattern)]


def _added(folder: Path, names: Collection[str], pattern: str) -> list[str]:
    found = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(pattern)))
    return [name for name in found if name not in names]

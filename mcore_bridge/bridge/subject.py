"""The model that a `Bridge` is about: its config and its small files, and where they came from."""

import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.base_sample import BaseSample
from mcore_bridge.checkpoints.checkpoint import Account, Description
from mcore_bridge.checkpoints.transformers4 import with_older_tokenizer
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.cache import commits_of
from mcore_bridge.formats.huggingface.hub import at_revision, is_hub_id, split_revision
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.formats.paths import path_of
from mcore_bridge.mapping.dtypes import DType, parse_float_dtype

_KEPT_BYTES = 100_000_000  # above any tokenizer, and below a data set that lies beside one


class Base(NamedTuple):
    """The checkpoint that a model was loaded from, and what its weights were then."""

    name: str | None  # None for tensors from memory
    sample: BaseSample


class Subject:
    def __init__(self, name: str, description: Description, grown_from: int | None) -> None:
        self.grown_from = grown_from  # the size of the vocabulary before tokens were added
        self.bases: WeakKeyDictionary[Any, Base] = WeakKeyDictionary()  # of each model, by its first chunk
        self.name, self.revision = split_revision(name)
        self.commits = commits_of([path_of(description.origin)]) if is_hub_id(name) else {}
        self.description, self.model = description, description.model
        self.model.arch.require_megatron()
        self.provenance: dict[str, Any] = {"source": name, "source_format": "live model", "options": {}}
        self.provenance |= {"commits": self.commits} if self.commits else {}
        self._assets: list[OutputFile] | None = None

    def assets(self) -> list[OutputFile]:
        """The tokenizer and the like, in memory: by the time of a save, their checkpoint may have been deleted."""
        if self._assets is None:
            account = Account()
            files = with_older_tokenizer(huggingface.copy_assets(self.description), account)
            for message in account.warnings:
                warnings.warn(message, stacklevel=2)
            self._assets = [file.in_memory() if file.size <= _KEPT_BYTES else file for file in files]
        gone = [file.copy_of for file in self._assets if file.copy_of and not file.copy_of.exists()]
        if gone:
            warnings.warn(
                f"Not saved, since it was too large to keep and is gone: {some_of(map(str, gone))}.", stacklevel=2
            )
        return [file for file in self._assets if file.copy_of not in gone]


def pinned(name: str, revision: str | None) -> str:
    if revision is not None and not is_hub_id(name):
        raise BridgeError(f"revision is for a model on the hub, and {name} is a path. Leave it out.")
    return at_revision(name, revision)


def as_dtype(value: str | torch.dtype | None) -> DType | None:
    return None if value is None else parse_float_dtype(value, "dtype")

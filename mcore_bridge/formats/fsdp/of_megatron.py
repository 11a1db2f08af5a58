"""Megatron's `fsdp_dtensor`: torch's distributed checkpoint, with the live model's names under `model.`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.pickles.inert import attributes
from mcore_bridge.formats.torch_dist.container import Container, open_container
from mcore_bridge.formats.torch_dist.reader import is_training_state
from mcore_bridge.mapping.store import RenamedStore, Store

_WRAPPERS = re.compile(r"^(model\.)?(module\.)*")


@dataclass(frozen=True)
class MegatronFsdp:
    container: Container
    weights: Store  # under the live names
    training_state: list[str]  # the tensors that are not the model's, and that were not looked at
    args: dict[str, Any]
    files: list[Path]


def live_name(key: str) -> str:
    return _WRAPPERS.sub("", key)


def are_megatrons(keys: Collection[str]) -> bool:
    return any(key.startswith("model.") and "decoder.layers.0." in key for key in keys) and any(
        key.endswith("embedding.word_embeddings.weight") for key in keys
    )


@parsed_once
def open_megatron_fsdp(folder: Path) -> MegatronFsdp:
    container = open_container(folder)
    with parsing(container.index, "torch_dist index"):
        state = dict.fromkeys(filter(is_training_state, container.entries))
        args = attributes(container.saved_object("args"))
    stored, files = container.tensors([key for key in container.entries if key not in state])
    weights = RenamedStore(stored, {live_name(key): key for key in stored.tensors})
    return MegatronFsdp(container, weights, list(state), args, [container.index, *files])

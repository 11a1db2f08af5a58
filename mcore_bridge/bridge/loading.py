"""What `Bridge.load_weights` does."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.differences import differing_settings, in_words
from mcore_bridge.bridge.subject import Subject, pinned
from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Checkpoint, OpenOptions
from mcore_bridge.checkpoints.settle import STRUCTURAL
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import PathName
from mcore_bridge.live import loading
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.sites import Sites
from mcore_bridge.lora.sources import SavedAdapter, merged, open_adapter
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import JoinedStore, Store, main_dtype
from mcore_bridge.modeling.ranks import world
from mcore_bridge.transfer.agreement import require_agreement


def load(
    subject: Subject,
    models: Any,
    source: PathName,
    peft_format: bool,
    skip: Sequence[str],
    revision: str | None,
    lora_alpha: float | None,
) -> None:
    live, ranks, read = LiveModel(subject.model, models), world(), Ledger()
    name = pinned(os.fspath(source), revision or subject.commits.get(os.fspath(source)))
    given = {} if lora_alpha is None else {"lora_alpha": lora_alpha}
    with read.blamed_first(), read.recording():
        if peft_format:
            live.load_adapter(lambda sites: _adapter(subject, name, sites, given))
            doubts = []
        else:
            doubts = _load(subject, live, name, skip, given)
    require_agreement(read, ranks, copies=True)
    ranks.on_all(read.require_unchanged)
    for message in doubts if ranks.rank == 0 else ():
        warnings.warn(message, stacklevel=3)


def _load(subject: Subject, live: LiveModel, source: str, skip: Sequence[str], given: Mapping[str, Any]) -> list[str]:
    """Returns the warnings."""
    dtype = main_dtype(live.layout.tensors)
    options = OpenOptions(
        fallback=subject.description, skip=skip, dequantise_to=dtype.name, master_weights=dtype == FLOAT32
    )
    checkpoint = world().on_all(lambda: open_checkpoint(source, options))
    weights = world().on_all(lambda: _fitted(subject, checkpoint, given))
    return [*checkpoint.account.warnings, *live.load(weights, str(checkpoint.path))]


def _adapter(subject: Subject, name: str, sites: Sites, given: Mapping[str, Any]) -> Adapter:
    saved = open_adapter(name)
    if saved.beside.tensors:
        raise BridgeError(
            f"{name} comes with trained base tensors ({some_of(saved.beside.tensors, 3)}), which a live adapter "
            "cannot hold. Merge it with `mcore-bridge convert`, and load that."
        )
    adapter = saved.fit(sites, given)
    for message in adapter.doubts():
        warnings.warn(message, stacklevel=3)
    if adapter.saved_base.tensors:
        warnings.warn(f"Left out {some_of(adapter.saved_base.tensors)}, the adapter's copy of the base.", stacklevel=3)
    return adapter


def _fitted(subject: Subject, checkpoint: Checkpoint, given: Mapping[str, Any]) -> Store:
    if checkpoint.adapter:
        checkpoint = merged(checkpoint, [SavedAdapter(checkpoint.adapter)], given, None)
    arch, account, weights = subject.model.arch, checkpoint.account, checkpoint.weights
    theirs = checkpoint.model.arch if checkpoint.known_description else arch
    theirs.require_megatron()
    differences = differing_settings(arch, replace(theirs, head=arch.head))  # A head shows in the tensors.
    for name, (ours, found) in differences.items():
        conflict = f"{checkpoint.path} has {name} = {in_words(found)}, but this model has {in_words(ours)}."
        if name in STRUCTURAL:
            raise BridgeError(conflict)
        account.warnings.append(f"{conflict} It will compute something else with the same weights.")
    if checkpoint.outside_model:
        account.warnings.append(
            f"Left out, as outside the language model: {some_of(checkpoint.outside_model.tensors)}."
        )
    if arch.head and not theirs.head:
        account.warnings.append(f"{checkpoint.path} is a language model, so the head starts untrained.")
        weights = account.skip(weights, {huggingface.HEAD} & weights.tensors.keys(), "replaced by the head")
        weights = JoinedStore(weights, loading.new_head(arch, main_dtype(weights.tensors)))
    return weights

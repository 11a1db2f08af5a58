"""What `Bridge.load_weights` does."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.differences import differing_settings, in_words
from mcore_bridge.bridge.subject import Base, Subject, pinned
from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Checkpoint, OpenOptions, PeftTensors
from mcore_bridge.checkpoints.settle import STRUCTURAL
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.hub import is_hub_id
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.live import loading
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.peft_writer import to_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.lora.sources import SavedAdapter, merged, open_adapter
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, main_dtype
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.modeling.ranks import world
from mcore_bridge.transfer.agreement import require_agreement
from mcore_bridge.transforms.new_tokens import GrownStore

with without_notices():
    from mcore_bridge.live.lora import adapters_of
    from mcore_bridge.live.receiving import Receiver
    from mcore_bridge.live.sampling import sample_of


@dataclass(frozen=True, kw_only=True)
class Options:
    peft_format: bool
    skip: Sequence[str]
    revision: str | None
    lora_alpha: float | None
    fused_experts: bool


def load(subject: Subject, models: Any, source: Any, options: Options) -> None:
    live = LiveModel(subject.model, models)
    given = {} if options.lora_alpha is None else {"lora_alpha": options.lora_alpha}
    if isinstance(source, str | os.PathLike):
        name = pinned(os.fspath(source), options.revision or subject.commits.get(os.fspath(source)))
        if options.peft_format:
            doubts = _from_unchanged_files(lambda: _load_adapter(subject, live, lambda: open_adapter(name), given))
        else:
            doubts = load_checkpoint_weights(subject, live, name, options.skip, given)
    else:
        doubts = _load_tensors(subject, live, source.items() if isinstance(source, Mapping) else source, options, given)
    for message in doubts if world().rank == 0 else ():
        warnings.warn(message, stacklevel=3)


def _from_unchanged_files(work: Callable[[], list[str]]) -> list[str]:
    read, ranks = Ledger(), world()
    with read.reading(), read.recording():
        doubts = work()
    require_agreement(read, ranks, copies=True)
    ranks.on_all(read.require_unchanged)
    return doubts


def load_checkpoint_weights(
    subject: Subject, live: LiveModel, source: str, skip: Sequence[str], given: Mapping[str, Any]
) -> list[str]:
    """Returns the warnings."""
    dtype = main_dtype(live.layout.tensors)
    options = OpenOptions(
        fallback=subject.description, skip=skip, dequantise_to=dtype.name, master_weights=dtype == FLOAT32
    )

    def work() -> list[str]:
        checkpoint = world().on_all(lambda: open_checkpoint(source, options))
        weights = world().on_all(lambda: _fitted(subject, checkpoint, given))
        doubts = [*checkpoint.account.warnings, *live.load(weights, str(checkpoint.path))]
        # A run's top may stand for a later save by the time that an adapter is merged.
        note_base(subject, live, source if is_hub_id(source) else str(checkpoint.path))
        return doubts

    return _from_unchanged_files(work)


def note_base(subject: Subject, live: LiveModel, name: str | None) -> None:
    subject.bases[live.chunks[0]] = Base(name, sample_of(live))
    for chunk, factors in adapters_of(live.chunks):
        factors.follow_base(chunk)


def _load_tensors(
    subject: Subject, live: LiveModel, pairs: Any, options: Options, given: Mapping[str, Any]
) -> list[str]:
    if not isinstance(pairs, Iterable) or options.revision:
        raise BridgeError("The source must be a path, or without a revision a mapping or a stream of (name, tensor).")
    if options.peft_format:  # Tensors have no config, so they are taken to have the live adapter's.
        tensors, own = dict(pairs), live.gather_adapter(rank0_only=False)
        assert own is not None
        config = to_peft(own, Sites(subject.model), None)[1] | dict(given)
        saved = SavedAdapter(PeftTensors(config, loading.TensorStore(tensors), "The adapter's tensors"))
        return _load_adapter(subject, live, lambda: saved, {})
    world().on_all(lambda: Receiver(live, options.fused_experts, subject.grown_from).take_all(pairs, options.skip))
    note_base(subject, live, None)
    return []


def _load_adapter(
    subject: Subject, live: LiveModel, open_saved: Callable[[], SavedAdapter], given: Mapping[str, Any]
) -> list[str]:
    doubts: list[str] = []

    def read(sites: Sites) -> Adapter:
        saved = open_saved()
        if saved.beside.tensors:
            raise BridgeError(
                f"{saved.folder} comes with trained base tensors ({some_of(saved.beside.tensors, 3)}), which a live "
                "adapter cannot hold. Merge it with `mcore-bridge convert`, and load that."
            )
        adapter = saved.fit(sites, given)
        adapter = _with_new_rows_loaded(live, adapter, sites) if subject.grown_from else adapter
        doubts.extend(adapter.doubts())
        if adapter.saved_base.tensors:
            doubts.append(f"Left out {some_of(adapter.saved_base.tensors)}, the adapter's copy of the base.")
        return adapter

    live.load_adapter(read)
    return doubts


def _with_new_rows_loaded(live: LiveModel, adapter: Adapter, sites: Sites) -> Adapter:
    """The adapter without its copies of a grown embedding and head. They go into the base, whose new rows they have."""
    assert live.lora is not None
    held, receiver = JoinedStore(adapter.saved_base, adapter.replaced), Receiver(live, fused_experts=False)
    tables = {name for name in sites.by_token if name in held.tensors and name not in live.lora.saved_names}
    for name in sorted(tables):
        receiver.take(name, loading.tensor_of(held, name))
    base, whole = (
        RenamedStore(s, {n: n for n in s.tensors if n not in tables}) for s in (adapter.saved_base, adapter.replaced)
    )
    return replace(adapter, saved_base=base, replaced=whole)


def conflicts(ours: Architecture, theirs: Architecture, origin: object) -> list[str]:
    """A warning for each setting that differs, or an error for one with which the tensors cannot fit."""
    found = []
    # A head shows in the tensors.
    for name, (own, other) in differing_settings(ours, replace(theirs, head=ours.head)).items():
        conflict = f"{origin} has {name} = {in_words(other)}, but this model has {in_words(own)}."
        if name in STRUCTURAL:
            raise BridgeError(conflict)
        found.append(f"{conflict} It will compute something else with the same weights.")
    return found


def _fitted(subject: Subject, checkpoint: Checkpoint, given: Mapping[str, Any]) -> Store:
    if checkpoint.adapter:
        checkpoint = merged(checkpoint, [SavedAdapter(checkpoint.adapter)], given, None)
    arch, account, weights = subject.model.arch, checkpoint.account, checkpoint.weights
    theirs = checkpoint.model.arch if checkpoint.known_description else arch
    theirs.require_megatron()
    sites = Sites(subject.model) if subject.grown_from else None
    if sites and (table := weights.tensors.get(sites.embedding)) and table.shape[:1] == (subject.grown_from,):
        weights = GrownStore(weights, sites.token_tables, arch.vocab_size)
        theirs = replace(theirs, vocab_size=arch.vocab_size)
    account.warnings += conflicts(arch, theirs, checkpoint.path)
    if checkpoint.outside_model:
        account.warnings.append(
            f"Left out, as outside the language model: {some_of(checkpoint.outside_model.tensors)}."
        )
    if arch.head and not theirs.head:
        account.warnings.append(f"{checkpoint.path} is a language model, so the head starts untrained.")
        weights = account.skip(weights, {huggingface.HEAD} & weights.tensors.keys(), "replaced by the head")
        weights = JoinedStore(weights, loading.new_head(arch, main_dtype(weights.tensors)))
    return weights

"""State that a trainer saved under the names of a live module's parameters, brought to the published names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint
from mcore_bridge.checkpoints.conform import in_published_spelling
from mcore_bridge.checkpoints.optimizer_state import MASTER, MOMENTS, Group, OptimizerState, Run
from mcore_bridge.checkpoints.tensor_names import Place, find_place
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import FirstRows, RenamedStore, Store
from mcore_bridge.optimizer.proof import Proven
from mcore_bridge.optimizer.values import WEIGHTS_ALONE, last_step, settings_of
from mcore_bridge.transforms.cast import CastStore


@dataclass(frozen=True)
class ByModuleName:
    origin: Path
    stores: Mapping[str, Store]  # by role; without masters if the weights are those
    groups: Sequence[tuple[Mapping[str, Any], Sequence[str]]]  # as torch saves each, and its parameters
    steps: Mapping[str, float | None]
    files: Sequence[Path]
    progress: Mapping[str, Any] = field(default_factory=dict)  # further fields of the `Run`
    gave_the_weights: bool = False  # The weights were rounded from these masters, so they prove nothing.


def published(saved: ByModuleName, checkpoint: Checkpoint) -> OptimizerState:
    weights, moments = checkpoint.weights, saved.stores[MOMENTS[0]]
    place = find_place(moments.tensors, checkpoint.description, saved.origin)
    if place is None:
        raise BridgeError(f"{saved.origin} has state for no tensor of this model. {WEIGHTS_ALONE}")

    def names_of(parameters: Sequence[str]) -> list[str]:
        own = RenamedStore(moments, {name: name for name in parameters if name in moments.tensors})
        return [name for name in _respelled(own, place, checkpoint).tensors if name in trained]

    stores = {role: _respelled(store, place, checkpoint) for role, store in saved.stores.items()}
    held = stores[MOMENTS[0]].tensors
    trained = {name: name for name in weights.tensors if name in held}
    others = [*(moments.tensors.keys() - place.names(moments.tensors).keys()), *(held.keys() - trained.keys())]
    if others:
        checkpoint.account.warnings.append(
            f"The optimizer state of {some_of(sorted(others))} is left out, since the model has no such tensors."
        )
    stores = {role: CastStore(_fitted(store, trained, checkpoint), FLOAT32) for role, store in stores.items()}
    if MASTER not in stores:
        stores[MASTER] = CastStore(RenamedStore(weights, trained), FLOAT32)
    elif not saved.gave_the_weights:
        stores[MASTER] = Proven(stores[MASTER], weights, saved.origin, "Its files may be of different saves.")
    step = last_step(saved.steps.values(), saved.origin)
    if MASTER not in saved.stores and (iteration := saved.progress.get("iteration", step)) != step:
        checkpoint.account.warnings.append(
            f"The trainer counts {iteration:,} steps, and {saved.origin} {step:,}. Unless the run skipped steps that "
            "overflowed, or began with an optimizer's state, the two are of different saves."
        )
    behind = sorted({int(own or 0) for own in saved.steps.values()} - {step})
    other_steps = {
        name: count for count in behind for name in names_of([n for n, s in saved.steps.items() if (s or 0) == count])
    }
    groups = [Group(settings_of(settings, saved.origin), names_of(names)) for settings, names in saved.groups]
    return OptimizerState(stores, Run(step=step, groups=groups, other_steps=other_steps, **saved.progress), saved.files)


def _respelled(store: Store, place: Place, checkpoint: Checkpoint) -> Store:
    own = RenamedStore(store, {name: stored for stored, name in place.names(store.tensors).items()})
    own = in_published_spelling(replace(checkpoint, weights=own, account=Account())).weights  # type: ignore[assignment]
    if not checkpoint.model.arch.tied_embeddings:
        return own
    # A tied parameter has its state under either of its names.
    embedding, head = checkpoint.model.rules[0].links[0].far.name, checkpoint.model.family.published("lm_head.weight")
    return RenamedStore(own, {embedding if name == head else name: name for name in own.tensors})


def _fitted(store: Store, trained: Mapping[str, str], checkpoint: Checkpoint) -> Store:
    """With the rows of the vocabulary that the weights have kept."""
    if lacking := trained.keys() - store.tensors.keys():
        raise BridgeError(f"{checkpoint.path} has only a part of the state of {some_of(lacking)}. {WEIGHTS_ALONE}")
    rows, model = checkpoint.model.arch.vocab_size, checkpoint.model
    by_token = {link.far.name for rule in model.rules if rule.vocabulary for link in rule.links} & trained.keys()
    longer = {n for n in by_token if store.tensors[n].shape[0] > rows == checkpoint.weights.tensors[n].shape[0]}
    store = FirstRows(RenamedStore(store, trained), longer, rows)
    for name, info in store.tensors.items():
        if info.shape != checkpoint.weights.tensors[name].shape:
            raise BridgeError(
                f"The optimizer state of {name} is {info}, but its weight in {checkpoint.path} is "
                f"{checkpoint.weights.tensors[name]}. {WEIGHTS_ALONE}"
            )
    return store

"""What the names of a folder's or a repository's files tell, and so what a new output may replace there."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface import assets
from mcore_bridge.formats.huggingface.assets import matches
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA, RELEASE, TRACKER, iteration_name

# Where converters put a Megatron model that has not been trained there.
FIRST_ITERATIONS = (RELEASE, iteration_name(0), iteration_name(1))


@dataclass(frozen=True)
class Kind:
    """A kind of model, as patterns of its files' names."""

    title: str
    weights: tuple[str, ...]
    indexes: tuple[str, ...]

    def is_in(self, names: Iterable[str]) -> bool:
        return any(matches(name, self.weights) for name in names)

    def files_in(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if matches(name, (*self.weights, *self.indexes))}


def _under(folders: Sequence[str], *names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{name}" for folder in folders for name in names)


HUGGING_FACE = Kind(
    "Hugging Face model",
    (SINGLE_FILE, f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors"),
    (INDEX, assets.OUTSIDE_MODEL),
)
MEGATRON = Kind(
    "Megatron checkpoint",
    _under(FIRST_ITERATIONS, "__*_*.distcp"),
    (TRACKER, *_under(FIRST_ITERATIONS, METADATA, BACKENDS, COMMON), assets.OUTSIDE_MODEL),
)
PEFT = Kind("PEFT adapter", (assets.ADAPTER_WEIGHTS, "adapter_model.bin"), (assets.ADAPTER_CONFIG,))
PICKLED = Kind(HUGGING_FACE.title, ("pytorch_model.bin", "pytorch_model-*-of-*.bin"), ("pytorch_model.bin.index.json",))
KINDS = (HUGGING_FACE, MEGATRON, PEFT)  # those that we write
TRAINER_STATE = "trainer_state.json"

_TRAINING_STATE = (
    *("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*", "optim_world_size_*", "scheduler.pt", "rng_state*.pth"),
    *("*mp_rank_*_states.pt", "*/*mp_rank_*_states.pt"),
)
# What only a trainer leaves, or a checkpoint that ours would be mixed up with.
_OF_A_TRAINER = (
    *_TRAINING_STATE,
    *_under(["checkpoint-[0-9]*", "last-checkpoint"], *_TRAINING_STATE, TRAINER_STATE, "*.safetensors", "*.bin"),
    *("latest_train_state.pt", *_under(FIRST_ITERATIONS, "train_state.pt", "mp_rank_*/*")),
    *("*.distcp", "mp_rank_*/*.pt", "last_checkpoint", "iter_[0-9]*.pth", "epoch_[0-9]*.pth"),
    *_under(["rank_[0-9]*", "checkpoint/rank_[0-9]*"], "*.ckpt", "*.safetensors"),
)
OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "pytorch_model.bin.index.json")
# What changes the model, the tokenizer or the template that some loader finds in a folder.
_LOADED = (*assets.LOADED, assets.ARGS, *PEFT.weights, *PEFT.indexes, *OTHER_WEIGHTS)
# Every name that this module looks at.
TELLING = (
    *(pattern for kind in KINDS for pattern in (*kind.weights, *kind.indexes)),
    *(*_OF_A_TRAINER, "iter_[0-9]*/*", *_LOADED),
)
# Names directly in a folder by which some reader finds, or takes along, a part of a checkpoint.
RESERVED = (
    *(pattern.partition("/")[0] for pattern in (*MEGATRON.indexes, *assets.PATTERNS, *OTHER_WEIGHTS)),
    *("mp_rank_*", "rank_[0-9]*", "unified_safe", "latest", "last_checkpoint", "run_config.yaml"),
    *(METADATA, "*.distcp", "*.pt", "*.pth", "*.bin", "*.ckpt"),
)


def iteration_of(name: str) -> str | None:
    """The Megatron iteration's folder that a name is, or lies in."""
    top = name.partition("/")[0]
    return top if re.fullmatch(rf"iter_[0-9]+|{RELEASE}", top) else None


def whole_kinds(present: Collection[str]) -> list[Kind]:
    """The kinds of whole model to look for. Pickles beside another model are not the one that loads."""
    others = [HUGGING_FACE, MEGATRON]
    alone = assets.CONFIG in present and not any(kind.is_in(present) for kind in others)
    return [*others, PICKLED] if alone else others


def signs_of_training(names: Collection[str]) -> list[str]:
    later = {folder for name in names if (folder := iteration_of(name)) and folder not in FIRST_ITERATIONS}
    first = {name.partition("/")[0] for name in names if matches(name, MEGATRON.weights)}
    own = {name for name in names if matches(name, _OF_A_TRAINER)}
    return sorted(later | own | (first if len(first) > 1 else set()))


def training_refusal(place: object, signs: Sequence[str]) -> str:
    return (
        f"{place} holds a training run ({some_of(signs, 3)}), which is never written into, not even with "
        "--exist_ok. Choose a new output, or move the run away first."
    )


@dataclass(frozen=True)
class Replacement:
    """What an output does to the files that are already in its place."""

    kind: Kind | None  # of the model that it replaces
    overwritten: Sequence[str] = ()
    removed: Sequence[str] = ()
    leftovers: Sequence[str] = ()  # these stay, and change what loads

    @property
    def replaced(self) -> list[str]:
        return sorted({*self.overwritten, *self.removed})

    def notes(self, place: object, done: bool = True, limit: int | None = 12) -> list[str]:
        what = f"the {self.kind.title} in {place}" if self.kind else f"files in {place}"
        limit = limit or len(self.replaced)
        replace, delete = ("Replaced", "Deleted") if done else ("Would replace", "Would delete")
        return [
            *([f"{replace} {what}: {some_of(self.overwritten, limit)}."] if self.overwritten else []),
            *([f"{delete} from {what}: {some_of(self.removed, limit)}."] if self.removed else []),
        ]

    def warnings(self, place: object) -> list[str]:
        return [
            f"{place} still holds {name}, which is no part of the new output, and which a loader may take for "
            "one. Delete it unless you mean that."
            for name in self.leftovers
        ]


def plan_replacement(
    place: object, present: Collection[str], new: Collection[str], spent: Collection[str]
) -> Replacement:
    """An output replaces the one model that is there, and nothing else. Raises where that has no clear meaning.

    `spent` are further files that may go, such as those that an earlier output wrote and nobody has changed.
    """
    if signs := signs_of_training(present):
        raise BridgeError(training_refusal(place, signs))
    kind = next((kind for kind in KINDS if kind.is_in(new)), None)
    if HUGGING_FACE.is_in(present) and MEGATRON.is_in(present):
        raise BridgeError(
            f"{place} holds two models, a {HUGGING_FACE.title} and a {MEGATRON.title}, and --exist_ok replaces "
            "only one. Choose a new output, or move one of them away first."
        )
    wholes = whole_kinds(present)
    kinds = wholes if assets.CONFIG in new else [kind] if kind else []
    gone = {*spent, *(name for replaced in kinds for name in replaced.files_in(present))}
    staying = [name for name in present if name not in gone and name not in new]
    for other in wholes:
        if other.is_in(staying) and (kind != PEFT or other == MEGATRON):  # An adapter may lie beside its base.
            raise BridgeError(
                f"{place} holds a {other.title}, and this output is no whole model to replace it with. "
                "Choose a new output."
            )
    overwritten, removed = sorted(set(present) & set(new)), sorted(gone - set(new))
    held = next((kind for kind in (*wholes, PEFT) if kind.is_in((*overwritten, *removed))), None)
    return Replacement(held, overwritten, removed, sorted(name for name in staying if matches(name, _LOADED)))

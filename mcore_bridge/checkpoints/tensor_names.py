"""Finds a model's tensors among names that wrappers have lengthened, or that a save of the backbone has shortened."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.family import Family
from mcore_bridge.checkpoints.checkpoint import Account, Description
from mcore_bridge.checkpoints.peft_state import PEFT_PREFIX, is_factor
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.store import RenamedStore, Store

HEADS = ("lm_head.", "score.")
# What DDP, DeepSpeed, torch.compile, FSDP, activation checkpointing and Lightning put around any module.
WRAPPERS = frozenset({
    "module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module",
    "_offload_wrapped_module", "_forward_module", "_original_module",
})  # fmt: skip


@dataclass(frozen=True)
class Landmarks:
    """The modules by which a family's model is known, each with a final dot. The defaults are the usual ones."""

    embedding: str = "model.embed_tokens."
    layers: str = "model.layers."
    others: tuple[str, ...] = ("model.norm.",)  # outside the layers, but for the head
    family: Family = field(default_factory=Family)
    own_words: frozenset[str] = frozenset()  # parts of its names that elsewhere are a wrapper's

    @classmethod
    def of(cls, description: Description | None) -> "Landmarks":
        if description is None or not description.is_supported:
            return cls()
        family, arch = description.model.family, description.model.arch
        whole, layer = Scope(arch), next(family.layers(arch))
        of_blocks = (rule for block in arch.blocks for rule in block.model_rules(whole, family.prefix))
        rules = (*family.embedding(whole), *family.output(whole), *of_blocks)
        ends = [link.far.name for rule in rules for link in rule.links]
        ends += family.mtp.outer_tensors(arch) if family.mtp else ()
        embedding, *others = ("".join(name.rpartition(".")[:2]) or name for name in ends)  # or a bare tensor
        if tower := arch.tower:
            others += (f"{tower.prefix}{name.partition('.')[0]}." for name, _ in tower.tensors)
        layers = layer.prefix.removesuffix("0.")
        others = [module for module in dict.fromkeys(others) if not module.startswith((*HEADS, layers))]
        return cls(embedding, layers, tuple(others), family, WRAPPERS & {*".".join([layers, *ends]).split(".")})

    @property
    def backbone(self) -> str:
        """What `AutoModel` leaves off its names."""
        return self.embedding.partition(".")[0] + "."

    def unwrapped(self, name: str) -> str:
        *modules, last = name.split(".")
        return ".".join([*(part for part in modules if part not in WRAPPERS or part in self.own_words), last])

    def is_wrapped(self, names: Iterable[str]) -> bool:
        text = "." + " .".join(names)
        return any(f".{wrapper}." in text for wrapper in WRAPPERS - self.own_words)

    def published(self, name: str) -> str:
        return self.family.published(name)

    def prefixes(self, names: Collection[str], modules: Collection[str], restored: str = "") -> set[str]:
        """What stands before any of these modules, whose names may lack `restored` at their start."""
        spellings = (*modules, *map(self.family.in_memory, modules))
        last = "|".join({re.escape(module.split(".")[-2]) for module in spellings if "." in module})
        ending = re.compile(rf"(?:.*?\.)??(?:{last})\.")
        paths = {match[0] for name in names if (match := ending.match(name))}

        def fitting(path: str) -> Iterator[str]:
            return (path[:at] for at in _starts(path) if self.published(restored + path[at:]) in modules)

        return {prefix for path in paths if (prefix := next(fitting(path), None)) is not None}


@dataclass(frozen=True)
class Place:
    """Where the model lies among a checkpoint's names."""

    landmarks: Landmarks
    prefix: str
    bare: bool = False  # The prefix stands for the backbone, so the head, if any, lies beside it.

    def names(self, stored: Collection[str]) -> dict[str, str]:
        """For each of the `stored` names that belongs to the model, its name there."""
        marks, found = self.landmarks, {}
        modules = (marks.embedding, marks.layers, *marks.others)
        roots = (*HEADS, *{"".join(module.partition(".")[:2]) for module in modules})
        for name in stored:
            plain = marks.unwrapped(name)
            if plain.startswith(self.prefix):
                rest = plain.removeprefix(self.prefix)
                if self.bare and marks.published(marks.backbone + rest).startswith(modules):
                    found[name] = marks.backbone + rest
                elif rest.startswith(roots) or marks.published(rest).startswith(roots):
                    found[name] = rest
            elif self.bare:
                rests = (plain.removeprefix(self.prefix[:at]) for at in _starts(self.prefix))
                if head := next((rest for rest in rests if rest.startswith(HEADS)), None):
                    found[name] = head
        return found


def _starts(name: str) -> list[int]:
    """Where each part of a name starts."""
    return [0, *(dot.end() for dot in re.finditer(r"\.", name))]


def prefixes_of(names: Collection[str]) -> list[str]:
    """What stands before the names of each language model of the usual kind: `llm.`, say, or nothing."""
    marks = Landmarks()
    body = marks.prefixes(names, [marks.embedding, marks.layers])
    return sorted(body or marks.prefixes(names, [*marks.others, HEADS[0]]))


def find_place(stored: Collection[str], description: Description | None, origin: Path) -> Place | None:
    """Where the language model lies among the tensors, or None if there is none."""
    marks = Landmarks.of(description)
    names = [marks.unwrapped(name) for name in stored]
    embedded, layered = (marks.prefixes(names, [module]) for module in (marks.embedding, marks.layers))
    # An encoder may name its layers as a language model does, but it has no token embedding.
    adapted = marks.prefixes(list(filter(is_factor, names)), [marks.layers])
    whole = embedded | adapted if embedded else layered
    bare = set() if whole else marks.prefixes(names, [marks.embedding], marks.backbone)
    prefixes = sorted(whole or bare or marks.prefixes(names, [*marks.others, HEADS[0]]))
    if len(prefixes) > 1:
        spare = [prefix for prefix in prefixes if prefix != "model."][-1]  # That one would match both models' names.
        other = next(name for name in stored if marks.unwrapped(name).startswith(spare))
        raise BridgeError(
            f"{origin} holds several language models, under {some_of(map(repr, prefixes))}. Choose one, by naming "
            f"the others as in --skip '{_through(other, spare)}*'. They are then in no output."
        )
    return Place(marks, prefixes[0], bool(bare)) if prefixes else None


def _through(name: str, prefix: str) -> str:
    """The start of a stored name that is `prefix` with its wrappers."""
    last = prefix.split(".")[-2] + "."
    return prefix if name.startswith(prefix) else name[: name.index(last) + len(last)]


def without_wrappers(stored: Store, account: Account) -> Store:
    """Strip wrappers' prefixes from tensors in which no model was found, so that they can still be compared."""
    marks = Landmarks()
    names = {marks.unwrapped(name): name for name in stored.tensors}
    if len(names) < len(stored.tensors) or not marks.is_wrapped(stored.tensors):
        return stored
    _note_wrappers(stored.tensors, marks, account)
    return RenamedStore(stored, names)


def _note_wrappers(names: Iterable[str], marks: Landmarks, account: Account) -> None:
    if wrappers := {part for name in names for part in name.split(".")[:-1]} & (WRAPPERS - marks.own_words):
        account.notes.append(f"Removed {some_of(f'`{part}.`' for part in sorted(wrappers))} from the tensor names.")


def take_model(stored: Store, place: Place, account: Account, origin: Path) -> tuple[Store, Store | None]:
    """The model's tensors under their own names, and all others under the names that they have."""
    names, inside = place.names(stored.tensors), dict[str, str]()
    for name, own in names.items():
        if inside.setdefault(own, name) != name:
            raise BridgeError(
                f"{origin} holds {own} twice, as {inside[own]} and as {name}. Choose one copy, by naming the other "
                "with --skip."
            )
    outside = {name: name for name in stored.tensors if name not in names}
    marks = place.landmarks
    _note_wrappers(names, marks, account)
    if place.bare and place.prefix:
        account.warnings.append(
            f"{origin} holds the model's backbone under `{place.prefix}`, which was taken for `{marks.backbone}`. "
            "Whatever the module around it computes is not a part of the output."
        )
    elif place.bare:
        account.notes.append(f"Put `{marks.backbone}` before the tensor names, which a saved backbone lacks.")
    elif wrapper := place.prefix.removesuffix(PEFT_PREFIX):
        account.notes.append(f"Removed the prefix `{wrapper}` from the tensor names.")
    if not outside and all(name == own for name, own in names.items()):
        return stored, None
    return RenamedStore(stored, inside), RenamedStore(stored, outside) if outside else None

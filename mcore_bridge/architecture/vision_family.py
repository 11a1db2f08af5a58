"""What the families with a tower share. Each is a language model of another family, with a tower beside it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family
from mcore_bridge.architecture.mtp import MtpNames
from mcore_bridge.mapping.links import Link
from mcore_bridge.mapping.rules import Rule


class VisionFamily(Family):
    """It comes first among a family's bases, before the family that reads the language model."""

    stock = False
    section = "text_config"
    prefix = "model.language_model."
    # The families that the language model may be of, and is written as when it is alone. The first is the default.
    # With several, the config chooses, and that one becomes a base of the family. With none, it is never alone.
    decoders: ClassVar[tuple[type[Family], ...]]
    # Whether transformers ties the embeddings if only the language model's own section asks for it.
    section_may_tie: ClassVar[bool] = False

    def for_config(self, config: Config) -> Family:
        if len(self.decoders) <= 1:
            return self
        text, by_type = config.section(str(self.section)), {kind.model_type: kind for kind in self.decoders}
        text.insist("model_type", *by_type)
        bases: tuple[type, type] = type(self), by_type[text.get("model_type", self.decoders[0].model_type)]
        return _joined(*bases)

    def architecture(self, config: Config) -> Architecture:
        arch = super().architecture(config)
        if self.section_may_tie and not arch.head and config.section(str(self.section)).flag("tie_word_embeddings"):
            arch = replace(arch, tied_embeddings=True)
        return replace(arch, tower=arch.tower and replace(arch.tower, published=self.published))

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        for rule in super().output(model):
            links = (Link(near, far._replace(name=self.published(far.name))) for near, far in rule.links)
            yield replace(rule, links=tuple(links))


class NestedFamily(VisionFamily):
    """Its files have a whole language model under `language_model.`, head and all, as LLaVA's do."""

    prefix = "language_model.model."
    aliases: ClassVar[Mapping[str, str]] = {
        r"^model\.(?!layers|embed_tokens|norm)": "",
        r"^language_model\.(?!model\.|lm_head)": prefix,
        r"^lm_head\b": "language_model.lm_head",
    }
    module_prefixes: ClassVar[Mapping[str, str]] = {
        r"^language_model\.model\.": "model.language_model.",
        r"^language_model\.(?=lm_head)": "",
        r"^(?=vision_tower|\w+_projector)": "model.",
    }


@cache
def _joined(family: type, decoder: type) -> Family:
    """A family with its language model's as a base."""

    def for_pickle(_: Family) -> tuple[Any, ...]:
        return _joined, (family, decoder)

    joined: Family = type(family.__name__, (family, decoder), {"decoders": (decoder,), "__reduce__": for_pickle})()
    return joined


def mtp_under(prefix: str, names: MtpNames) -> MtpNames:
    """The names of a language model's layers for multi-token prediction, when its own start with `prefix`."""
    inside = {key: name for key, name in vars(names).items() if str(name).startswith(Family.prefix)}
    return replace(names, **{key: prefix + name.removeprefix(Family.prefix) for key, name in inside.items()})


def moves(names: Mapping[str, str]) -> dict[str, str]:
    """For `aliases` and `module_prefixes`: the starts of names, each with its other spelling. `*` is a number."""
    patterns = (r"(\d+)".join(map(re.escape, old.split("*"))) for old in names)
    return {rf"^{old}\b": new.replace("*", r"\1") for old, new in zip(patterns, names.values(), strict=True)}

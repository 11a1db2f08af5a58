"""The matrices of a model that can take an adapter, derived from its rules."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mcore_bridge.families.registry import Model
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.rules import Rule

EMBEDDING_KEY, HEAD_KEY = "embedding.word_embeddings.weight", "output_layer.weight"

# transformers 5 names a MoE block's modules otherwise in memory than on disk, and peft saves the former.
_IN_MEMORY = (
    (r"\.block_sparse_moe\.(gate|experts)\b", r".mlp.\1"),
    (r"\.router\.layer\b", ".router"),
    (r"\.(input|output)_linear\.weight$|\.experts\..*", ".experts"),
)


def name_in_memory(name: str) -> str:
    for pattern, replacement in _IN_MEMORY:
        name = re.sub(pattern, replacement, name)
    return name


def module_of(site: Window) -> str:
    return site.name.removesuffix(".weight")


@dataclass(frozen=True, eq=False)
class Linear:
    """A Megatron matrix, and the sites whose rows it holds. A site is a whole [out, in] Hugging Face matrix."""

    rule: Rule

    @cached_property
    def sites(self) -> list[Window]:
        return list(dict.fromkeys(_site(link.far) for link in self.rule.links))

    def rows(self, site: Window) -> np.ndarray:
        """For each row of the site, the row of the Megatron matrix."""
        rows = np.empty(site.size[0], np.int64)
        for near, far in self.rule.links:
            if _site(far) == site:
                span = far.box[far.axes[0]]
                rows[span.start : span.stop : span.step] = near.box[0]
        return rows

    @property
    def module(self) -> str:
        return self.rule.key.removesuffix(".weight")

    @property
    def is_embedding(self) -> bool:
        return self.rule.key == EMBEDDING_KEY

    @property
    def is_router(self) -> bool:
        return self.module.endswith("router")

    @property
    def parameter_in_memory(self) -> str | None:
        """For experts and routers, which transformers 5 holds as bare parameters: peft's name for it."""
        if self.rule.expert is not None:
            return name_in_memory(self.sites[0].name) + (".gate_up_proj" if self.rule.gated else ".down_proj")
        return name_in_memory(self.sites[0].name) if self.is_router else None


def _site(window: Window) -> Window:
    box = tuple(range(size) if axis in window.axes else window.box[axis] for axis, size in enumerate(window.shape))
    return window._replace(box=box)


class Sites:
    """A tied model has a site for its head too, since an adapter may change one side alone."""

    def __init__(self, model: Model) -> None:
        self.model = model
        tied = model.arch.tied_embeddings
        self.rules = replace(model, arch=replace(model.arch, tied_embeddings=False)).rules if tied else model.rules
        self.linears = [Linear(rule) for rule in self.rules if _takes_adapter(rule)]
        self.shapes = {link.far.name: link.far.shape for rule in self.rules for link in rule.links}
        names = {rule.key: rule.links[0].far.name for rule in self.rules if rule.key in (EMBEDDING_KEY, HEAD_KEY)}
        self.embedding, self.head = names[EMBEDDING_KEY], names[HEAD_KEY]

    @cached_property
    def modules(self) -> dict[str, tuple[Linear, Window]]:
        """The sites that are a module's weight on disk, by the module's name."""
        return {module_of(s): (linear, s) for linear in self.linears for s in linear.sites if len(s.shape) == 2}

    @cached_property
    def parameters(self) -> dict[str, list[Linear]]:
        """By `parameter_in_memory`: a router, or one matrix of each expert of a layer."""
        found: dict[str, list[Linear]] = {}
        for linear in self.linears:
            if name := linear.parameter_in_memory:
                found.setdefault(name, []).append(linear)
        return found


def _takes_adapter(rule: Rule) -> bool:
    whole_rows = (link.near.size[1:] == _site(link.far).size[1:] == rule.shape[1:] for link in rule.links)
    return len(rule.shape) == 2 and rule.key.endswith(".weight") and bool(rule.links) and all(whole_rows)

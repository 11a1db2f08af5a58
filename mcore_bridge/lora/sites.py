"""The matrices of a model that can take an adapter, derived from its rules."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mcore_bridge.architecture.family import Family
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.layout import EMBEDDING_KEY, FOREIGN, HEAD_KEY, MEGATRON_TOWER
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule, copies_in
from mcore_bridge.registry import Model

_OTHER_TABLES = ("per_layer_embedding", ".position_embeddings", ".position_embedding", ".pos_embed")


def module_of(site: Window) -> str:
    return site.name.removesuffix(".weight")


@dataclass(frozen=True, eq=False)
class Linear:
    """A Megatron matrix, and the sites whose rows it holds. A site is a whole [out, in] Hugging Face matrix."""

    rule: Rule
    family: Family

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

    def factor_rule(self, suffix: str, name: str, shape: Shape) -> Rule:
        """A factor that lies beside this matrix in Megatron, and is the whole tensor `name` on the far side."""
        link, rule = Link(Window.of("", shape), Window.of(name, shape)), self.rule
        factor = Rule(self.module + suffix, shape, (link,), rule.layer, rule.expert, key_prefix=rule.key_prefix)
        placed = {name: getattr(rule, name) for name in ("stack", "stacked_with", "experts", "inside")}
        return replace(factor, **placed)

    @property
    def module(self) -> str:
        return self.rule.key.removesuffix(".weight")

    @property
    def is_embedding(self) -> bool:
        return self.rule.key == EMBEDDING_KEY or self.module.endswith(_OTHER_TABLES)

    @property
    def in_tower(self) -> bool:
        return self.rule.key_prefix in (*FOREIGN, MEGATRON_TOWER)

    @property
    def in_mtp(self) -> bool:
        """Whether the site is in a layer for multi-token prediction.

        transformers has no such layers, so peft neither makes nor loads their factors.
        """
        return "mtp" in self.rule.key_prefix.split(".")

    @property
    def is_router(self) -> bool:
        return self.module.endswith("router")

    @property
    def parameter_in_memory(self) -> str | None:
        """For experts and routers, which transformers 5 holds as bare parameters: peft's name for it."""
        if self.rule.expert is None and not self.is_router:
            return None
        name = self.family.with_module_prefix(self.sites[0].name)
        if self.rule.expert is None:
            return self.family.in_memory(name)
        matrix = "gate_up_proj" if self.rule.gated else "up_proj" if self.rule.tp_axis == 0 else "down_proj"
        return f"{self.family.module_in_memory(name)}.{matrix}"


def _site(window: Window) -> Window:
    box = tuple(range(size) if axis in window.axes else window.box[axis] for axis, size in enumerate(window.shape))
    return window._replace(box=box)


class Sites:
    """All the places where an adapter can change a model.

    A tied model has a site for its head too, since an adapter may change one side alone.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        tied = model.arch.tied_embeddings
        self.rules = replace(model, arch=replace(model.arch, tied_embeddings=False)).rules if tied else model.rules
        self.linears = [Linear(rule, model.family) for rule in self.rules if _takes_adapter(rule)]
        self.shapes = {link.far.name: link.far.shape for rule in self.rules for link in rule.links}
        names = {rule.key: rule.links[0].far.name for rule in self.rules if rule.key in (EMBEDDING_KEY, HEAD_KEY)}
        self.embedding, self.head = names[EMBEDDING_KEY], names[HEAD_KEY]

    @property
    def by_token(self) -> tuple[str, ...]:
        """The tensors that have a row for each token."""
        return (self.embedding,) if self.model.arch.head else (self.embedding, self.head)

    @property
    def token_tables(self) -> set[str]:
        """`by_token`, and the copies of those that layers for multi-token prediction store."""
        return {*self.by_token, *(copy for copy, name in copies_in(self.rules).items() if name in self.by_token)}

    def under(self, model: Model) -> "Sites":
        """The same sites in the same model, with the keys and rows that `model` has of another tool."""
        return self if model is self.model else Sites(model)

    def in_memory(self, name: str) -> str:
        """transformers 5's name for a tensor or a module of the files."""
        return self.model.family.module_in_memory(self.with_module_prefix(name))

    def tensor_in_memory(self, name: str) -> str:
        """As `in_memory`, but a stack of experts keeps its own name, and does not stand for its module."""
        prefixed = self.with_module_prefix(name)
        return prefixed if prefixed in self.parameters else self.model.family.in_memory(prefixed)

    def with_module_prefix(self, name: str) -> str:
        return self.model.family.with_module_prefix(name)

    def published(self, name: str) -> str:
        """The files' spelling of a tensor's name."""
        return self.model.family.published(name)

    @cached_property
    def modules(self) -> dict[str, tuple[Linear, Window]]:
        """The sites that are a module's weight on disk, by the module's name."""
        linears = (*self.linears, *self.without_megatron_module)
        return {module_of(s): (linear, s) for linear in linears for s in linear.sites if len(s.shape) == 2}

    @cached_property
    def without_megatron_module(self) -> list[Linear]:
        """Hugging Face linears that Megatron keeps in parts or as a bare parameter. Each stands for itself."""
        taken, found = {link.far.name for linear in self.linears for link in linear.rule.links}, {}
        for rule in (rule for rule in self.rules if not rule.in_memory):
            for name, shape in ((link.far.name, link.far.shape) for link in rule.links):
                if name not in taken and len(shape) == 2 and name.endswith(".weight"):
                    link = Link(Window.of("", shape), Window.of(name, shape))
                    found[name] = Linear(
                        Rule(name, shape, (link,), rule.layer, key_prefix=rule.key_prefix), self.model.family
                    )
        return list(found.values())

    @cached_property
    def parameters(self) -> dict[str, list[Linear]]:
        """The sites of each `parameter_in_memory`: a router, or one matrix of each expert of a layer."""
        found: dict[str, list[Linear]] = {}
        for linear in self.linears:
            if name := linear.parameter_in_memory:
                found.setdefault(name, []).append(linear)
        return found


def _takes_adapter(rule: Rule) -> bool:
    whole_rows = (link.near.size[1:] == _site(link.far).size[1:] == rule.shape[1:] for link in rule.links)
    is_module = rule.expert is not None or all(link.far.name.endswith(".weight") for link in rule.links)
    is_module = is_module and not rule.in_memory
    return len(rule.shape) == 2 and rule.key.endswith(".weight") and bool(rule.links) and is_module and all(whole_rows)

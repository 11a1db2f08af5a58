"""Which factors a `LoraConfig` gives a live model, and how those become an adapter and back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.lora.adapter import Adapter, ComputedStore, Factor, Matrix, TokenRows, values
from mcore_bridge.lora.fusion import Group, fused_a, fused_b, fused_rank
from mcore_bridge.lora.peft_config import PeftConfig
from mcore_bridge.lora.sites import Linear, Sites, module_of
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY, Layout, Placement
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo
from mcore_bridge.registry import Model

# A live factor has a block of columns for each site and a scale for each block, so it is not ms-swift's.
MARK = ".lora_blocks_"


@dataclass(frozen=True, eq=False)
class Target:
    linear: Linear
    key: str  # of the base weight, in the sharded state dict
    groups: list[Group]
    scales: list[float]

    @property
    def rank(self) -> int:
        return fused_rank(self.groups)

    def factor_key(self, factor: str) -> str:
        return f"{self.key.removesuffix('.weight')}{MARK}{factor}"

    def factor_name(self, factor: str) -> str:
        return f"{self.factor_key(factor)}/{self.linear.rule.expert}"

    def shape(self, factor: str) -> tuple[int, int]:
        rows, columns = self.linear.rule.shape
        return (self.rank, columns) if factor == "A" else (rows, self.rank)

    def gains(self) -> np.ndarray:
        gains = np.zeros(self.shape("B"), np.float32)
        for group, scale in zip(self.groups, self.scales, strict=True):
            for site in group.sites:
                gains[self.linear.rows(site), group.span] = scale
        return gains


@dataclass(frozen=True, eq=False)
class Tokens:
    """The rows of an embedding or a head that are trained alone."""

    linear: Linear
    key: str  # of the base weight, in the sharded state dict
    indices: list[int]

    @property
    def name(self) -> str:
        return self.linear.sites[0].name

    @property
    def rows_key(self) -> str:
        return f"{self.key.removesuffix('.weight')}{MARK}rows"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indices), self.linear.rule.shape[1]


class LivePlan:
    def __init__(self, model: Model, settings: Mapping[str, Any], local_names: bool) -> None:
        self.sites = Sites(model)
        self._config = config = PeftConfig(_with_default_targets(settings, model), "The LoraConfig")
        config.settings.require("use_dora", False)
        config.settings.require("bias", "none")
        config.settings.require("init_lora_weights", True)
        self.dropout = config.settings.number("lora_dropout", 0.0)
        for module in (self.sites.in_memory(linear.module) for linear in self.sites.without_megatron_module):
            if config.targets_module(module, is_plain_linear=False):
                raise BridgeError(f"A live adapter cannot target {module}, which is no module of its own in Megatron.")
        placement = Placement(self.sites.rules, Layout(stacked=False, local=local_names))
        self.targets: dict[tuple[str, int | None], Target] = {}
        for linear in self.sites.linears:
            if target := self._target(linear, placement.place(linear.rule).name):
                self.targets[target.key, linear.rule.expert] = target
        if not self.targets:
            raise BridgeError("The LoraConfig's target_modules and target_parameters name no layer of this model.")
        saved = [rule for rule in self.sites.rules if self._saves(rule)]
        self.trained_whole = {placement.place(rule).name for rule in saved}
        self.saved_names = list(dict.fromkeys(link.far.name for rule in saved for link in rule.links))
        self.tokens = {tokens.key: tokens for tokens in self._tokens(placement)}

    def _tokens(self, placement: Placement) -> Iterator[Tokens]:
        """As in peft, a list is for the embedding, and a tied head follows that."""
        sites, chosen = self.sites, self._config.settings.get("trainable_token_indices")
        if not chosen:
            return
        tables = sites.by_token[:1] if sites.model.arch.tied_embeddings else sites.by_token
        modules = {sites.in_memory(name).removesuffix(".weight"): name for name in sites.by_token}
        endings = list(chosen) if isinstance(chosen, dict) else list(modules)[:1]
        if unknown := [ending for ending in endings if not any(module.endswith(ending) for module in modules)]:
            raise BridgeError(f"trainable_token_indices names {some_of(unknown)}. Name {' or '.join(modules)}.")
        found = {
            name: self._config.token_indices(module, sites.shapes[name][0])
            for module, name in modules.items()
            if module.endswith(tuple(endings))
        }
        if len(tables) < len(sites.by_token) and found.pop(sites.head, None) not in (None, found.get(sites.embedding)):
            raise BridgeError("The head is tied to the embedding, so trainable_token_indices must name the embedding.")
        for linear in (linear for linear in sites.linears if found.get(linear.sites[0].name) and not linear.in_mtp):
            tokens = Tokens(linear, placement.place(linear.rule).name, found[linear.sites[0].name])
            if len(set(tokens.indices)) < len(tokens.indices) or tokens.key in self.trained_whole:
                raise BridgeError(
                    f"A row of {tokens.name} is listed twice, or is in modules_to_save too. Name it once."
                )
            yield tokens

    @property
    def meaning(self) -> dict[str, Any]:
        """All that decides what the factors' values compute, as plain data."""
        blocks = {
            target.factor_key("A"): [
                ([module_of(site) for site in group.sites], group.rank, scale)
                for group, scale in zip(target.groups, target.scales, strict=True)
            ]
            for target in self.targets.values()
        }
        return blocks | {"whole": self.saved_names} | {own.rows_key: own.indices for own in self.tokens.values()}

    def _target(self, linear: Linear, key: str) -> Target | None:
        config, parameter = self._config, linear.parameter_in_memory
        plain = linear.rule.layer is not None and not linear.is_router
        names = {site: self._names_of(linear, module_of(site)) for site in linear.sites}
        blocks: list[tuple[tuple[Window, ...], str]] = [
            ((site,), module_of(site) if parameter else names[site][0])
            for site in linear.sites
            if any(config.targets_module(name, plain) for name in names[site])
        ]
        if parameter and config.targets_parameter(parameter):
            blocks = [(tuple(linear.sites), parameter)]
        if blocks and (linear.is_embedding or linear.rule.key == HEAD_KEY):
            raise BridgeError(f"A live adapter cannot target {blocks[0][1]}. Put it in modules_to_save instead.")
        groups: list[Group] = []
        for sites, name in blocks:
            groups.append(Group(sites, fused_rank(groups), config.rank(name)))
        return Target(linear, key, groups, [config.scale(name) for _, name in blocks]) if groups else None

    def _names_of(self, linear: Linear, stored: str) -> tuple[str, ...]:
        """transformers' name for a module, and the files' too, unless in a tower that may be another module's."""
        held = self.sites.in_memory(stored)
        return (held,) if linear.in_tower and held.rpartition(".")[2] != stored.rpartition(".")[2] else (held, stored)

    def _saves(self, rule: Rule) -> bool:
        modules = {self.sites.in_memory(link.far.name).rpartition(".")[0] for link in rule.links}
        saved = [module for module in modules if self._config.saves(module)]
        tied = self.sites.model.arch.tied_embeddings and rule.key in (EMBEDDING_KEY, HEAD_KEY)
        if saved and (tied or len(saved) < len(modules) or rule.expert is not None):
            raise BridgeError(
                f"modules_to_save names {saved[0]}, which a live model cannot train alone: it is tied to another "
                "module, fused with one, or an expert."
            )
        return bool(saved)

    @property
    def changed_keys(self) -> set[str]:
        """The base tensors that merging changes."""
        return {target.key for target in self.targets.values()} | self.tokens.keys()

    @property
    def rules(self) -> list[Rule]:
        """The rules for the factors. Their far side is each whole factor, under `Target.factor_name`."""
        return [own.linear.factor_rule(f"{MARK}rows", own.rows_key, own.shape) for own in self.tokens.values()] + [
            target.linear.factor_rule(MARK + factor, target.factor_name(factor), target.shape(factor))
            for target in self.targets.values()
            for factor in "AB"
        ]

    def adapter_of(self, gathered: Store) -> Adapter:
        factors = {}
        for target in self.targets.values():
            name = target.factor_name("A")
            for group, scale in zip(target.groups, target.scales, strict=True):
                for site in group.sites:
                    a = partial(_block, gathered, name, group.span, slice(None))
                    b = partial(_block, gathered, target.factor_name("B"), target.linear.rows(site), group.span)
                    factors[site] = Factor(a, b, group.rank, scale, gathered.tensors[name].dtype, name)
        replaced = RenamedStore(gathered, {name: name for name in self.saved_names})
        rows = {
            own.name: TokenRows(own.indices, partial(values, gathered, own.rows_key)) for own in self.tokens.values()
        }
        return Adapter("The live adapter", factors, replaced, dropout=self.dropout, token_rows=rows)

    def left_out(self, adapter: Adapter) -> set[Target]:
        """The targets in MTP layers, if the adapter has nothing for those layers, as none from peft has."""
        mtp = {target for target in self.targets.values() if target.linear.in_mtp}
        return set() if any(site in adapter.factors for target in mtp for site in target.linear.sites) else mtp

    def factors_of(self, adapter: Adapter) -> Store:
        """The live factors that compute `adapter`, with the tensors that it trains whole."""
        replace(adapter, token_rows={}).require_plain()
        left_out = self.left_out(adapter)
        self._require_same_targets(adapter, left_out)
        self._require_same_tokens(adapter)
        makers: dict[str, tuple[TensorInfo, Matrix]] = {
            own.rows_key: (TensorInfo(own.shape, FLOAT32), adapter.token_rows[own.name].values)
            for own in self.tokens.values()
        }
        for target in self.targets.values():
            groups = [] if target in left_out else target.groups
            fitted = {site: factor for group in groups for site, factor in _fitted(group, adapter).items()}
            given = target.linear, groups, fitted, target.rank
            makers[target.factor_name("A")] = TensorInfo(target.shape("A"), FLOAT32), partial(fused_a, *given)
            makers[target.factor_name("B")] = (
                TensorInfo(target.shape("B"), FLOAT32),
                partial(fused_b, *given, target.scales),
            )
        return JoinedStore(ComputedStore(makers), adapter.replaced)

    def _require_same_tokens(self, adapter: Adapter) -> None:
        theirs = {name: list(rows.indices) for name, rows in adapter.token_rows.items()}
        if self.sites.model.arch.tied_embeddings and theirs.get(self.sites.head) == theirs.get(self.sites.embedding):
            theirs.pop(self.sites.head, None)
        if theirs != {own.name: own.indices for own in self.tokens.values()}:
            raise BridgeError(
                f"{adapter.origin} has other trainable_token_indices. Call add_lora with the adapter's own config."
            )

    def _require_same_targets(self, adapter: Adapter, left_out: set[Target]) -> None:
        live = {
            site for target in set(self.targets.values()) - left_out for group in target.groups for site in group.sites
        }
        # A fused adapter has factors for all of q, k and v, with zeros for those that were not trained.
        extra = [site.name for site, factor in adapter.factors.items() if site not in live and factor.b().any()]
        extra += [name for name in adapter.replaced.tensors if name not in self.saved_names]
        absent = [site.name for site in live if site not in adapter.factors]
        absent += [name for name in self.saved_names if name not in adapter.replaced.tensors]
        if extra or absent:
            problem = (
                f"also changes {some_of(sorted(extra))}" if extra else f"has nothing for {some_of(sorted(absent))}"
            )
            raise BridgeError(f"{adapter.origin} {problem}. Call add_lora with the adapter's own config.")


def _fitted(group: Group, adapter: Adapter) -> dict[Window, Factor]:
    """The group's factors at its own rank. A fused adapter's higher rank is mostly zeros, which can go."""
    factors = {site: adapter.factors[site] for site in group.sites}
    first, *others = factors.values()
    if not all(np.array_equal(first.a(), other.a()) for other in others):
        raise BridgeError(f"{adapter.origin} has separate lora_A's where the live adapter shares one: {first.name}.")
    if first.rank <= group.rank:
        return factors
    used = np.any([factor.b().any(axis=0) for factor in factors.values()], axis=0)
    if used.sum() > group.rank:
        raise BridgeError(
            f"{adapter.origin}: {first.name} needs rank {used.sum()}, and the live adapter has {group.rank}. "
            "Call add_lora with that rank."
        )
    kept = np.argsort(~used, kind="stable")[: group.rank]
    return {
        site: replace(factor, a=partial(_take, factor.a, kept, 0), b=partial(_take, factor.b, kept, 1), rank=group.rank)
        for site, factor in factors.items()
    }


def _take(matrix: Matrix, indices: np.ndarray, axis: int) -> np.ndarray:
    return matrix().take(indices, axis)


def _block(store: Store, name: str, rows: Any, columns: slice) -> np.ndarray:
    return values(store, name)[rows, columns]


def _with_default_targets(settings: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """The config with peft's default targets: q and v, and a classifier's head trained whole."""
    filled = dict(settings)
    if settings.get("target_modules") is None and not settings.get("target_parameters"):
        filled["target_modules"] = ["q_proj", "v_proj"]
    if model.arch.head:
        filled["modules_to_save"] = [*(settings.get("modules_to_save") or ()), "score"]
    return filled

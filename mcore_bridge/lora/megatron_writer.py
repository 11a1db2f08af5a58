"""An adapter as ms-swift or Megatron-Bridge loads it: one rank and one scale, on every layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints.megatron_factors import FACTOR
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.lora.adapter import Adapter, ComputedStore, Matrix, common_dtype
from mcore_bridge.lora.fusion import alpha_for, common_scale, fused_a, fused_b, fused_rank, groups_of
from mcore_bridge.lora.megatron_names import bridge_factor_key, factor_key, rows_by_rank, saved_key
from mcore_bridge.lora.sites import Linear, Sites
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.layout import FOREIGN, VISUAL, Layout, Placement, extra_state_key
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.rules import Rule, never_rounded
from mcore_bridge.mapping.store import JoinedStore, Store, TensorInfo


@dataclass(frozen=True)
class MegatronAdapter:
    store: Store  # under the names on disk
    places: list[Window]
    settings: dict[str, Any]  # for args.json
    notes: list[str]

    @property
    def for_run_config(self) -> dict[str, Any]:
        """The settings under the names of Megatron-Bridge's LoRA."""
        names = {
            "dim": "lora_rank",
            "alpha": "lora_alpha",
            "dropout": "lora_dropout",
            "target_modules": "target_modules",
        }
        return {theirs: self.settings[ours] for theirs, ours in names.items()} | {"share_expert_adapters": False}

    @property
    def extra_state_keys(self) -> list[str]:
        """The `_extra_state` objects that go with the factors.

        Both tools' factors are Megatron or Transformer Engine linears, and each asks for one.
        """
        factors = (p for p in self.places if FACTOR.fullmatch(p.name) and not p.name.startswith(VISUAL))
        return [extra_state_key(p.name.removesuffix(".weight"), p) for p in factors if p.name.endswith(".weight")]


def to_megatron(
    adapter: Adapter, sites: Sites, layout: Layout, parallel: Parallel, for_bridge: bool
) -> MegatronAdapter:
    """The adapter under Megatron-Bridge's names if `for_bridge`, and else under ms-swift's."""
    adapter.require_plain()
    factors, sites = adapter.factors, sites.under(sites.model.in_dialect("megatron-bridge" if for_bridge else "swift"))
    if homeless := [x.module for x in sites.without_megatron_module if x.sites[0] in factors]:
        raise BridgeError(
            f"{adapter.origin} changes {some_of(homeless)}, for which a Megatron adapter has no place. "
            "Pass --merge_lora true."
        )
    if for_bridge:
        _require_linears_alone(adapter, sites)
    # Both tools name a target by its last part, and then want factors wherever that name occurs.
    kinds = {_kind(linear) for linear in sites.linears if any(site in factors for site in linear.sites)}
    groups = {
        linear: groups_of(linear, factors) for linear in sites.linears if {linear.module, _last_part(linear)} & kinds
    }
    rank, scale = max(map(fused_rank, groups.values()), default=1), common_scale(list(factors.values()))
    dtype = common_dtype(factors.values()) if scale else FLOAT32

    def b(linear: Linear) -> np.ndarray:
        fused = fused_b(linear, groups[linear], factors, rank, scale or 1.0)
        ranks = parallel.tensor if linear.rule.expert is None else parallel.expert_tensor
        return fused[rows_by_rank(len(fused), ranks)] if linear.rule.gated and not for_bridge else fused

    makers: dict[str, tuple[TensorInfo, Matrix]] = {}
    rules = list(_saved_rules(adapter, sites))
    saved = [] if for_bridge else sorted({rule.key.rsplit(".", 2)[-2] for rule in rules})
    rules = rules if for_bridge else [replace(rule, key=saved_key(rule.key)) for rule in rules]
    for linear in groups:
        pair = partial(fused_a, linear, groups[linear], factors, rank), partial(b, linear)
        for factor, shape, make in _oriented(linear, rank, *pair):
            name = f"{len(makers)}"
            makers[name] = TensorInfo(shape, dtype), make
            key = (bridge_factor_key if for_bridge else factor_key)(linear, factor)
            rules.append(linear.factor_rule(key, name, shape))
    placement = Placement(rules, layout)
    store = placement.correspondence().near_view(JoinedStore(ComputedStore(makers), adapter.replaced), adapter.origin)
    settings = {
        "tuner_type": "lora",
        "lora_rank": rank,
        "lora_alpha": alpha_for(scale or 1.0, rank),
        "lora_dropout": adapter.dropout,
        "lora_bias": "none",
        "use_rslora": False,
        "target_modules": sorted(kinds),
        "modules_to_save": saved,
    }
    notes = []
    if any(factor.rank != rank for factor in factors.values()):
        notes.append(f"Fused modules and one rank for all need rank {rank}. The adapter is exact: the rest is zeros.")
    if scale is None and factors:
        notes.append("The modules' scales differ, so each was folded into its lora_B, in float32.")
    if "linear_fc1" in kinds and not for_bridge:
        notes.append(
            f"ms-swift reads linear_fc1.lora_B rightly only at the size that it is written for: TP {parallel.tensor}."
            " --tensor_model_parallel_size chooses another."
        )
    return MegatronAdapter(store, placement.places, settings, notes)


def _require_linears_alone(adapter: Adapter, sites: Sites) -> None:
    """Megatron-Bridge saves only routers' biases whole, and has no factors for a table or transformers' modules."""
    foreign = (linear for linear in sites.linears if linear.is_embedding or linear.rule.key_prefix in FOREIGN)
    changed = [site.name for linear in foreign for site in linear.sites if site in adapter.factors]
    if changed := [*changed, *sorted(adapter.replaced.tensors.keys() - never_rounded(sites.rules))]:
        raise BridgeError(
            f"{adapter.origin} changes {some_of(changed)}, for which an adapter of Megatron-Bridge has no place. "
            "Pass --merge_lora true."
        )


def _kind(linear: Linear) -> str:
    """The last parts in transformers' tower, such as `proj` and `0`, also name modules that are no linears."""
    return linear.module if linear.rule.key_prefix == VISUAL else _last_part(linear)


def _last_part(linear: Linear) -> str:
    return linear.module.rpartition(".")[2]


def _oriented(linear: Linear, rank: int, a: Matrix, b: Matrix) -> list[tuple[str, tuple[int, int], Matrix]]:
    rows, columns = linear.rule.shape
    if linear.is_embedding:
        return [("A", (rank, rows), lambda: b().T), ("B", (columns, rank), lambda: a().T)]
    return [("A", (rank, columns), a), ("B", (rows, rank), b)]


def _saved_rules(adapter: Adapter, sites: Sites) -> Iterator[Rule]:
    replaced = adapter.replaced.tensors
    keys = {rule.key for rule in sites.rules if any(link.far.name in replaced for link in rule.links)}
    for rule in sites.rules:
        if rule.key in keys:
            if absent := [link.far.name for link in rule.links if link.far.name not in replaced]:
                raise BridgeError(
                    f"{adapter.origin} trains a part of Megatron's {rule.key} whole (modules_to_save or bias), but not "
                    f"{some_of(dict.fromkeys(absent))}. A Megatron adapter cannot hold that. Pass --merge_lora true."
                )
            yield replace(rule, local_key=None)

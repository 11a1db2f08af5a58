"""An adapter as peft loads it with transformers 5."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.qkv_apart import parts_of
from mcore_bridge.checkpoints.conform import regroup_experts
from mcore_bridge.errors import BridgeError
from mcore_bridge.lora.adapter import Adapter, ComputedStore, Factor, Matrix, common_dtype
from mcore_bridge.lora.fusion import alpha_for, common_scale, fused_a, fused_b, fused_rank, groups_of
from mcore_bridge.lora.peft_config import PREFIX
from mcore_bridge.lora.peft_names import TOKEN_ROWS
from mcore_bridge.lora.sites import Linear, Sites
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo

_Makers = dict[str, tuple[TensorInfo, Matrix]]


def to_peft(adapter: Adapter, sites: Sites, base_model: str | None) -> tuple[Store, dict[str, Any]]:
    """The tensors of `adapter_model.safetensors`, and `adapter_config.json`."""
    replace(adapter, token_rows={}).require_plain()
    makers, tokens = _token_tensors(adapter, sites)
    settings: dict[str, tuple[int, float]] = {}  # the rank and the scale of each target
    for on_disk, (linear, site) in sites.modules.items():
        if (factor := adapter.factors.get(site)) and not linear.parameter_in_memory:
            parts = parts_of(on_disk, sites.model.family, sites.model.arch)
            for module, rows in (parts or {sites.in_memory(on_disk): range(site.size[0])}).items():
                own = replace(factor, b=partial(_rows_of, factor.b, rows))
                makers |= _module_tensors(module, linear, (len(rows), site.size[1]), own)
                settings[module] = factor.rank, factor.scale
    modules = list(settings)
    parameters = [
        n for n, linears in sites.parameters.items() if any(s in adapter.factors for x in linears for s in x.sites)
    ]
    for name in parameters:
        if sites.model.family.experts_as_stored and sites.published(name) not in sites.shapes:
            raise BridgeError(
                f"This model's own code has no parameter {name} for peft to adapt. Merge the adapter, or keep it in "
                "Megatron's format."
            )
        owner, _, kind = name.rpartition(".")
        inner = kind.endswith("up_proj") and f"{owner}.down_proj" in parameters
        tensors, settings[name] = _parameter_tensors(
            owner + ".base_layer" * inner, sites.parameters[name], adapter.factors
        )
        makers |= tensors
    whole, saving = _whole_tensors(adapter, sites, Counter([*modules, *(n.rpartition(".")[0] for n in parameters)]))
    config = {
        "peft_type": "LORA",
        "peft_version": "0.19.1",  # the first that reads experts' factors as they are written here
        "task_type": _task(sites),
        "base_model_name_or_path": base_model,
        **_rank_settings(settings),
        "lora_dropout": 0.0 if parameters else adapter.dropout,  # peft has no dropout for parameters.
        "target_modules": _shortest(modules, _all_modules(sites)),
        **({"target_parameters": _shortest(parameters, sites.parameters, parts=2)} if parameters else {}),
        **saving,
        **({"trainable_token_indices": tokens} if tokens else {}),
        "fan_in_fan_out": any(site.axes == (1, 0) for site in adapter.factors),
        "inference_mode": True,
    }
    return JoinedStore(ComputedStore(makers), whole), config


def _token_tensors(adapter: Adapter, sites: Sites) -> tuple[_Makers, Any]:
    """The rows that were trained alone, and `trainable_token_indices`."""
    dtype, width = common_dtype(adapter.factors.values()), sites.model.arch.hidden_size
    rows = {sites.in_memory(name).removesuffix(".weight"): own for name, own in adapter.token_rows.items()}
    makers: _Makers = {
        f"{PREFIX}{module}{TOKEN_ROWS}": (TensorInfo((len(own.indices), width), dtype), own.values)
        for module, own in rows.items()
    }
    if adapter.token_rows.keys() == {sites.embedding}:
        return makers, list(adapter.token_rows[sites.embedding].indices)
    return makers, {module: list(own.indices) for module, own in rows.items()}


def _rows_of(matrix: Matrix, rows: Sequence[int]) -> np.ndarray:
    return matrix()[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]


def _module_tensors(module: str, linear: Linear, size: tuple[int, int], factor: Factor) -> _Makers:
    (rows, columns), rank, dtype = size, factor.rank, factor.dtype
    if linear.is_embedding:
        return {
            f"{PREFIX}{module}.lora_embedding_A": (TensorInfo((rank, rows), dtype), lambda: factor.b().T),
            f"{PREFIX}{module}.lora_embedding_B": (TensorInfo((columns, rank), dtype), lambda: factor.a().T),
        }
    return {
        f"{PREFIX}{module}.lora_A.weight": (TensorInfo((rank, columns), dtype), factor.a),
        f"{PREFIX}{module}.lora_B.weight": (TensorInfo((rows, rank), dtype), factor.b),
    }


def _parameter_tensors(
    module: str, linears: list[Linear], factors: Mapping[Window, Factor]
) -> tuple[_Makers, tuple[int, float]]:
    """A router, or a stack of experts with one rank and one scale for all."""
    own = [factors[site] for linear in linears for site in linear.sites if site in factors]
    groups = {linear: groups_of(linear, factors) for linear in linears}
    rank, scale = max(map(fused_rank, groups.values())), common_scale(own)
    dtype, (rows, columns) = common_dtype(own) if scale else FLOAT32, linears[0].rule.shape

    def a() -> np.ndarray:
        return np.concatenate([fused_a(linear, groups[linear], factors, rank) for linear in linears])

    def b() -> np.ndarray:
        order = np.concatenate([linears[0].rows(site) for site in linears[0].sites])
        stacked = [fused_b(linear, groups[linear], factors, rank, scale or 1.0)[order] for linear in linears]
        return np.stack(stacked, axis=2).reshape(rows, -1)

    def b_as_a() -> np.ndarray:
        return b().reshape(rows, rank, -1).T.reshape(-1, rows)

    def a_as_b() -> np.ndarray:
        return a().reshape(-1, rank, columns).T.reshape(columns, -1)

    swapped = len(linears) > 1 and linears[0].family.misleads_peft
    (inputs, first), (outputs, second) = ((rows, b_as_a), (columns, a_as_b)) if swapped else ((columns, a), (rows, b))
    makers: _Makers = {
        f"{PREFIX}{module}.lora_A.weight": (TensorInfo((len(linears) * rank, inputs), dtype), first),
        f"{PREFIX}{module}.lora_B.weight": (TensorInfo((outputs, len(linears) * rank), dtype), second),
    }
    return makers, (rank, scale or 1.0)


def _whole_tensors(adapter: Adapter, sites: Sites, wrappers: Counter[str]) -> tuple[Store, dict[str, Any]]:
    """`wrappers` counts how often peft wraps each module."""
    base, whole = (_with_fused_experts(s, sites, adapter.origin) for s in (adapter.saved_base, adapter.replaced))
    for name in (n for n in (*base.tensors, *whole.tensors) if parts_of(n, sites.model.family, sites.model.arch)):
        raise BridgeError(f"{adapter.origin} holds all of {name}, for which peft has no place. Pass --merge_lora true.")
    replaced = list(map(sites.tensor_in_memory, whole.tensors))
    saved = {name.rpartition(".")[0] for name in replaced if not name.endswith(".bias")}
    lone_biases = [name for name in replaced if name.rpartition(".")[0] not in saved]

    def stored(name: str) -> str:
        module, _, kind = sites.tensor_in_memory(name).rpartition(".")
        wrapper = ".token_adapter.base_layer" if name in adapter.token_rows else ".base_layer" * wrappers[module]
        return f"{PREFIX}{module}{wrapper}.{kind}"

    stores = (RenamedStore(store, {stored(n): n for n in store.tensors}) for store in (base, whole))
    # With bias="all", peft loads whichever biases it finds.
    config = {"modules_to_save": sorted(saved) or None, "bias": "all" if lone_biases else "none"}
    return JoinedStore(*stores), config


def _with_fused_experts(store: Store, sites: Sites, origin: str) -> Store:
    """Experts that were trained whole, as transformers 5 holds them."""
    model = sites.model
    if not store.tensors or model.arch.moe is None or model.one_spelling_of_experts:
        return store
    found: list[Rule] = []
    wanted: list[Rule] = []
    for layer in filter(blocks.Scope.has_experts, model.family.layers(model.arch)):
        own = [rule for rule in model.family.experts(layer) if rule.expert is not None]
        if keys := {rule.key for rule in own if any(link.far.name in store.tensors for link in rule.links)}:
            module = own[0].links[0].far.name.removeprefix(layer.prefix).partition(".")[0]
            first = "gate_up_proj" if layer.arch.activation.gated else "up_proj"
            fused = blocks.fused_experts(layer, f"{module}.experts.{first}", f"{module}.experts.down_proj")
            found += (rule for rule in own if rule.key in keys)
            wanted += (rule for rule in fused if rule.key in keys)
    return regroup_experts(store, found, wanted, origin) if found else store


def _rank_settings(settings: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    alphas = {name: alpha_for(scale, rank) for name, (rank, scale) in settings.items()}
    ranks = {name: rank for name, (rank, _) in settings.items()}
    rank, alpha = (next((value for value, _ in Counter(table.values()).most_common()), 8) for table in (ranks, alphas))
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(name): own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {re.escape(name): own for name, own in alphas.items() if own != alpha},
    }


def _all_modules(sites: Sites) -> set[str]:
    """What peft matches a target against: also convolutions and containers, and experts by their names on disk."""
    names = {module for module, (linear, _) in sites.modules.items() if linear.parameter_in_memory}
    for parts in (name.split(".") for name in set(map(sites.in_memory, sites.shapes))):
        names.update(".".join(parts[:count]) for count in range(1, len(parts)))
    return names


def _shortest(chosen: list[str], everything: Iterable[str], parts: int = 1) -> list[str]:
    """The ends of the names where those mean exactly the chosen ones, and otherwise the whole names."""
    end = partial(_end, parts=parts)
    others = {end(name) for name in set(everything) - set(chosen)}
    return sorted({name if end(name) in others else end(name) for name in chosen})


def _end(name: str, parts: int) -> str:
    return ".".join(name.split(".")[-parts:])


def _task(sites: Sites) -> str:
    head = sites.model.arch.head
    return "CAUSAL_LM" if head is None else "TOKEN_CLS" if head.per_token else "SEQ_CLS"

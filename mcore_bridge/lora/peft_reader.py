"""Reads an adapter as peft saves it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from mcore_bridge.architecture.qkv_apart import fused_qkv_of, parts_of
from mcore_bridge.checkpoints.checkpoint import Account, PeftTensors
from mcore_bridge.checkpoints.conform import with_published_experts
from mcore_bridge.errors import BridgeError
from mcore_bridge.lora.adapter import Adapter, Factor, Matrix, TokenRows, values
from mcore_bridge.lora.fusion import one_below_the_other
from mcore_bridge.lora.peft_config import PREFIX, PeftConfig
from mcore_bridge.lora.peft_names import FACTOR, TOKEN_ROWS, in_whole_model, lead_of, whole_name, with_lead
from mcore_bridge.lora.side_weights import SideWeights
from mcore_bridge.lora.sites import Linear, Sites
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

_ANOTHER_BASE = "The adapter was made for another base model; pass the right one with --model."
_NOT_OF_THE_BASE = (
    "Pass the model that the run trained with --model. To go on without what that tensor learned, save the file "
    "again without it, or move the file out of the folder."
)


def read_peft(saved: PeftTensors, beside: SideWeights, sites: Sites, files: Sequence[Path] = ()) -> Adapter:
    """Read a PEFT adapter.

    `saved` has plain names. `beside` holds the base tensors that the run trained and saved apart.
    """
    return _Reader(saved, beside, sites).read(files)


class _Reader:
    def __init__(self, saved: PeftTensors, beside: SideWeights, sites: Sites) -> None:
        self._store, self._origin, self._sites = JoinedStore(beside, saved.tensors), saved.origin, sites
        self._side_weights = beside
        self._beside = beside.tensors.keys() - saved.tensors.tensors.keys()
        self._config = PeftConfig(saved.config, f"The config of {saved.origin}")
        self._factors: dict[Window, Factor] = {}
        self._by_memory_name = {sites.in_memory(name): name for name in sites.shapes}

    def read(self, files: Sequence[Path]) -> Adapter:
        modules: dict[str, dict[str, str]] = {}
        replaced: dict[str, str] = {}
        saved_base: dict[str, str] = {}
        for stored in self._store.tensors:
            if match := FACTOR.fullmatch(stored.removeprefix(PREFIX)):
                modules.setdefault(match[1], {})[match[2]] = stored
            elif not stored.endswith(TOKEN_ROWS):
                is_base = stored.endswith(".base_layer.weight") or stored in self._beside
                names, name = saved_base if is_base else replaced, self._on_disk(whole_name(stored))
                if stored in self._beside and names.get(name) in self._beside:
                    self._side_weights.require_same(names[name], stored)
                names[name] = stored
        self._follow_the_tie(replaced, saved_base)
        whole, base = self._whole(replaced), self._whole(saved_base)
        model = self._sites.model
        joined = self._read_parts_of_fused(modules) if fused_qkv_of(model.family, model.arch) else set()
        for module, parts in modules.items():
            if module not in joined:
                self._read_module(module, parts)
        self._require_all_targets(modules)
        dropout = self._config.settings.number("lora_dropout", 0.0)
        return Adapter(self._origin, self._factors, whole, base, dropout, files, self._token_rows())

    def _follow_the_tie(self, replaced: dict[str, str], saved_base: dict[str, str]) -> None:
        """Apply a saved tensor to both sides of a tied weight, as peft does.

        Only `modules_to_save` gives one side of a tied weight a tensor of its own. Any other is loaded into both.
        """
        pair, sites = self._sites.by_token, self._sites
        if not sites.model.arch.tied_embeddings:
            return
        own = [name for name in pair if name in replaced]
        if len(own) == 1 and not self._config.saves(replaced[own[0]].removeprefix(PREFIX).removesuffix(".weight")):
            saved_base[own[0]] = replaced.pop(own[0])
        if all(saved_base.get(name) in self._beside for name in pair):  # A run saves both only if it untied them.
            replaced.update({name: saved_base.pop(name) for name in pair if name not in replaced})

    def _token_rows(self) -> dict[str, TokenRows]:
        sites, rows = self._sites, {}
        for stored in (stored for stored in self._store.tensors if stored.endswith(TOKEN_ROWS)):
            module = stored.removeprefix(PREFIX).removesuffix(TOKEN_ROWS)
            if (name := self._on_disk(f"{module}.weight")) not in sites.by_token:
                raise BridgeError(f"{self._origin} trains single rows of {module}, which are no tokens. Use peft.")
            vocabulary, width = sites.shapes[name]
            indices = self._config.token_indices(module, vocabulary)
            self._require_shape(stored, (len(indices), width), "It does not fit trainable_token_indices.")
            rows[name] = TokenRows(indices, cache(partial(values, self._store, stored)))
        if self._config.settings.get("trainable_token_indices") and not rows:
            raise BridgeError(
                f"The config of {self._origin} has trainable_token_indices, but their rows are missing. Save the "
                "adapter again."
            )
        if sites.model.arch.tied_embeddings and sites.embedding in rows:
            rows.setdefault(sites.head, rows[sites.embedding])
        return rows

    def _on_disk(self, name: str) -> str:
        moved = in_whole_model(name, self._sites)
        known = (self._by_memory_name.get(spelling) for spelling in (name, moved, f"model.{name}"))
        return next(filter(None, known), None) or self._sites.published(moved)

    def _whole(self, names: Mapping[str, str]) -> Store:
        """Tensors that replace the base's, as its files have them. `names` gives the stored name of each."""
        store = with_published_experts(self._sites.model, RenamedStore(self._store, names), self._origin, Account())
        for name, info in store.tensors.items():
            if (shape := self._sites.shapes.get(name)) == info.shape:
                continue
            stored = names.get(name, name)
            holder, hint = self._origin, _ANOTHER_BASE
            if stored in self._beside:
                holder, hint = str(self._side_weights.file_of[stored]), _NOT_OF_THE_BASE
            if shape is None:
                raise BridgeError(f"{holder} holds {stored}, which the base model has no place for. {hint}")
            raise BridgeError(f"{holder}: {stored} has shape {list(info.shape)}, not {list(shape)}. {hint}")
        return store

    def _read_parts_of_fused(self, modules: Mapping[str, dict[str, str]]) -> set[str]:
        """Reads the factors of modules that are rows of one tensor in the files, and gives their names."""
        model, read = self._sites.model, set[str]()
        for name, (linear, site) in self._sites.modules.items():
            factors = []
            for module, rows in parts_of(name, model.family, model.arch).items():
                if module in modules or (self._config.targets_module(module, True) and not linear.in_mtp):
                    self._require_whole(module, modules.get(module, {}))
                    factors.append((rows, self._factor(module, linear, (len(rows), site.size[1]), modules[module])))
                    read.add(module)
            if factors:
                self._factors[site] = one_below_the_other(factors, site.size[0])
        return read

    def _require_whole(self, module: str, parts: dict[str, str]) -> None:
        dora = self._config.settings.flag("use_dora")
        for part in ("A", "B", *(("magnitude_vector",) if dora else ())):
            if part not in parts:
                raise BridgeError(
                    f"{self._origin} has {next(iter(parts.values()), 'it as a target')}, but no {module}.lora_{part}. "
                    "Save the adapter again."
                )
        if "magnitude_vector" in parts and not dora:
            raise BridgeError(f"{self._origin} holds {parts['magnitude_vector']}, but its config lacks use_dora.")

    def _read_module(self, module: str, parts: dict[str, str]) -> None:
        self._require_whole(module, parts)
        if parameter := self._wrapped_parameter(module):
            self._read_parameter(parameter, parts)
        elif found := self._sites.modules.get(self._on_disk(f"{module}.weight").removesuffix(".weight")):
            self._factors[found[1]] = self._factor(module, found[0], found[1].size, parts)
        elif len(self._sites.shapes.get(self._on_disk(f"{module}.weight"), ())) > 2:
            raise BridgeError(
                f"{self._origin} adapts {module}, which is a convolution. Only factors of matrices are read. Merge "
                "this adapter with peft's merge_and_unload, and convert the result."
            )
        else:
            raise BridgeError(f"{self._origin} holds {parts['A']}, but the base model has no {module}. {_ANOTHER_BASE}")

    def _wrapped_parameter(self, module: str) -> str | None:
        """Which parameter a wrapper adapts.

        peft wraps a module once for each targeted parameter, the first one innermost.
        """
        owner, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        names = (f"{owner}.{name}" for name in ("down_proj", "gate_up_proj", "up_proj", "weight"))
        targeted = [name for name in names if self._linears_of(name) and self._config.targets_parameter(name)]
        return targeted[depth] if depth < len(targeted) else None

    def _linears_of(self, parameter: str) -> list[Linear]:
        parameters = self._sites.parameters
        moved = self._sites.with_module_prefix(self._sites.published(in_whole_model(parameter, self._sites)))
        return parameters.get(parameter) or parameters.get(moved, [])

    def _factor(self, module: str, linear: Linear, size: Shape, parts: dict[str, str]) -> Factor:
        rank, (rows, columns) = self._config.rank(module), size
        a: Matrix = partial(values, self._store, parts["A"])
        b: Matrix = partial(values, self._store, parts["B"])
        if linear.is_embedding:
            rows, columns = columns, rows
        self._require_factors(parts, rank, (rank, columns), (rows, rank))
        magnitude = None
        if stored := parts.get("magnitude_vector"):
            self._require_shape(stored, (rows,))
            magnitude = _then(
                partial(values, self._store, stored), partial(np.expand_dims, axis=int(not linear.is_embedding))
            )
        if linear.is_embedding:
            a, b = _then(b, np.transpose), _then(a, np.transpose)
        dtype = self._store.tensors[parts["A"]].dtype
        return Factor(a, b, rank, self._config.scale(module), dtype, parts["A"], magnitude)

    def _read_parameter(self, name: str, parts: dict[str, str]) -> None:
        """The factors of a stacked parameter.

        Expert e has the rows e*r to (e+1)*r of A, and every E-th column of B from e on.
        """
        linears, rank, scale = self._linears_of(name), self._config.rank(name), self._config.scale(name)
        count, (rows, columns), first = len(linears), linears[0].rule.shape, linears[0].sites[0]
        family = self._sites.model.family
        transposed = first.axes[0] > first.axes[1] or family.transposed_experts
        swapped = count > 1 and self._config.swaps_expert_factors(transposed, transposed and not family.misleads_peft)
        if swapped:
            rows, columns = columns, rows
        self._require_factors(parts, rank, (count * rank, columns), (rows, count * rank))
        for expert, linear in enumerate(linears):
            a: Matrix = partial(
                values, self._store, parts["A"], (range(expert * rank, (expert + 1) * rank), range(columns))
            )
            b: Matrix = partial(values, self._store, parts["B"], (range(rows), range(expert, count * rank, count)))
            if swapped:
                a, b = _then(b, np.transpose), _then(a, np.transpose)
            fused, start = Factor(a, b, rank, scale, self._store.tensors[parts["A"]].dtype, parts["A"]), 0
            for site in linear.sites:
                own = np.arange(start, start + site.size[0])
                self._factors[site] = replace(fused, b=_then(b, partial(np.take, indices=own, axis=0)))
                start += site.size[0]

    def _require_factors(self, parts: dict[str, str], rank: int, a: Shape, b: Shape) -> None:
        hint = f"The config gives it rank {rank}. If that is right, the adapter was made for another base model."
        self._require_shape(parts["A"], a, hint)
        self._require_shape(parts["B"], b, hint)

    def _require_shape(self, stored: str, shape: Shape, hint: str = _ANOTHER_BASE) -> None:
        if (found := self._store.tensors[stored].shape) != shape:
            raise BridgeError(f"{self._origin}: {stored} has shape {list(found)}, not {list(shape)}. {hint}")

    def _require_all_targets(self, saved: Iterable[str]) -> None:
        """Refuse an adapter that lacks a factor which its config targets.

        peft itself would only warn, and leave such a module as it was.
        """
        per_module = any(
            ".experts." in f.name and ".experts.lora" not in f.name.replace(".base_layer", "")
            for f in self._factors.values()
        )
        # The config spells names as the tensors do, and an older transformers had the files' names in memory too.
        sites, lead = self._sites, lead_of(saved)
        older = any(module in sites.modules and module != sites.in_memory(module) for module in saved)
        targets = [
            (module, site)
            for module, (linear, site) in sites.modules.items()
            if linear.rule.layer is not None and not linear.is_router and (per_module or linear.rule.expert is None)
            if self._config.targets_module(with_lead(module if older else sites.in_memory(module), lead), True)
        ]
        parameters = self._sites.parameters.items()
        targets += [
            (n, ls[0].sites[0])
            for n, ls in parameters
            if ls[0].rule.layer is not None and self._config.targets_parameter(with_lead(n, lead))
        ]
        for name, site in targets:
            if site not in self._factors:
                raise BridgeError(
                    f"The config of {self._origin} targets {name}, but its lora_A and lora_B are missing. The adapter "
                    "is incomplete, or was made for another base model."
                )
        if not self._store.tensors:
            raise BridgeError(f"{self._origin} holds no tensors. Save the adapter again.")


def _then(read: Matrix, change: Callable[[np.ndarray], np.ndarray]) -> Matrix:
    return lambda: change(read())

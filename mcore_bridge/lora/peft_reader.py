"""Reads an adapter as peft saves it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mcore_bridge.checkpoints.checkpoint import PeftTensors
from mcore_bridge.errors import BridgeError
from mcore_bridge.lora.adapter import Adapter, Factor, Matrix, values
from mcore_bridge.lora.peft_config import PREFIX, PeftConfig
from mcore_bridge.lora.sites import Linear, Sites
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import RenamedStore

_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_SPARE_BIAS = re.compile(r"\.(modules_to_save|original_module)\.bias$")
_ANOTHER_BASE = "The adapter was made for another base model; pass the right one with --model."


def read_peft(saved: PeftTensors, sites: Sites, files: Sequence[Path] = ()) -> Adapter:
    return _Reader(saved, sites).read(files)


class _Reader:
    def __init__(self, saved: PeftTensors, sites: Sites) -> None:
        self._store, self._origin, self._sites = saved.tensors, saved.origin, sites
        self._config = PeftConfig(saved.config, f"The config of {saved.origin}")
        self._factors: dict[Window, Factor] = {}
        self._by_memory_name = {sites.in_memory(name): name for name in sites.shapes}

    def read(self, files: Sequence[Path]) -> Adapter:
        modules: dict[str, dict[str, str]] = {}
        replaced: dict[str, str] = {}
        saved_base: dict[str, str] = {}
        for stored in self._store.tensors:
            name = stored.removeprefix(PREFIX)
            if match := _FACTOR.fullmatch(name):
                modules.setdefault(match[1], {})[match[2]] = stored
            elif not self._is_spare(stored):
                (saved_base if name.endswith(".base_layer.weight") else replaced)[self._whole(stored)] = stored
        for module, parts in modules.items():
            self._read_module(module, parts)
        self._require_all_targets(modules)
        whole, base = (RenamedStore(self._store, names) for names in (replaced, saved_base))
        dropout = self._config.settings.number("lora_dropout", 0.0)
        return Adapter(self._origin, self._factors, whole, base, dropout, files)

    def _is_spare(self, stored: str) -> bool:
        """With bias="all", peft saves the bias of a module that is trained whole thrice, and loads the plain one."""
        plain = _SPARE_BIAS.sub(".bias", stored)
        return plain != stored and plain in self._store.tensors

    def _on_disk(self, name: str) -> str:
        return self._by_memory_name.get(name) or self._sites.published(name)

    def _whole(self, stored: str) -> str:
        """The base tensor that a stored one replaces."""
        name = self._on_disk(stored.removeprefix(PREFIX).replace(".base_layer.", "."))
        if name not in self._sites.shapes:
            raise BridgeError(f"{self._origin} holds {stored}, which the base model has no place for. {_ANOTHER_BASE}")
        self._require_shape(stored, self._sites.shapes[name])
        return name

    def _read_module(self, module: str, parts: dict[str, str]) -> None:
        dora = self._config.settings.flag("use_dora")
        for part in ("A", "B", *(("magnitude_vector",) if dora else ())):
            if part not in parts:
                raise BridgeError(
                    f"{self._origin} has {next(iter(parts.values()))}, but no {module}.lora_{part}. "
                    "Save the adapter again."
                )
        if "magnitude_vector" in parts and not dora:
            raise BridgeError(f"{self._origin} holds {parts['magnitude_vector']}, but its config lacks use_dora.")
        if parameter := self._wrapped_parameter(module):
            self._read_parameter(parameter, parts)
        elif found := self._sites.modules.get(self._on_disk(f"{module}.weight").removesuffix(".weight")):
            self._read_matrix(module, *found, parts)
        else:
            raise BridgeError(f"{self._origin} holds {parts['A']}, but the base model has no {module}. {_ANOTHER_BASE}")

    def _wrapped_parameter(self, module: str) -> str | None:
        """peft wraps a module once for each targeted parameter, the first one innermost."""
        owner, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        names = (f"{owner}.{name}" for name in ("down_proj", "gate_up_proj", "weight"))
        targeted = [name for name in names if self._linears_of(name) and self._config.targets_parameter(name)]
        return targeted[depth] if depth < len(targeted) else None

    def _linears_of(self, parameter: str) -> list[Linear]:
        parameters = self._sites.parameters
        return parameters.get(parameter) or parameters.get(self._sites.published(parameter), [])

    def _read_matrix(self, module: str, linear: Linear, site: Window, parts: dict[str, str]) -> None:
        rank, (rows, columns) = self._config.rank(module), site.size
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
        self._factors[site] = Factor(a, b, rank, self._config.scale(module), dtype, parts["A"], magnitude)

    def _read_parameter(self, name: str, parts: dict[str, str]) -> None:
        """Expert e has the rows e*r to (e+1)*r of A, and every E-th column of B from e on."""
        linears, rank, scale = self._linears_of(name), self._config.rank(name), self._config.scale(name)
        count, (rows, columns), first = len(linears), linears[0].rule.shape, linears[0].sites[0]
        transposed = first.axes[0] > first.axes[1] or self._sites.model.family.transposed_experts
        swapped = count > 1 and self._config.swaps_expert_factors(transposed)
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
        """peft itself would only warn, and leave such a module as it was."""
        per_module = any(
            ".experts." in f.name and ".experts.lora" not in f.name.replace(".base_layer", "")
            for f in self._factors.values()
        )
        # The config spells names as the tensors do, and an older transformers had the files' names in memory too.
        older = any(module in self._sites.modules and module != self._sites.in_memory(module) for module in saved)
        targets = [
            (module, site)
            for module, (linear, site) in self._sites.modules.items()
            if linear.rule.layer is not None and not linear.is_router and (per_module or linear.rule.expert is None)
            if self._config.targets_module(module if older else self._sites.in_memory(module), is_plain_linear=True)
        ]
        parameters = self._sites.parameters.items()
        targets += [
            (n, ls[0].sites[0])
            for n, ls in parameters
            if ls[0].rule.layer is not None and self._config.targets_parameter(n)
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

"""Reads a Megatron adapter in ms-swift's naming or in Megatron-Bridge's."""

import math
import re
from collections.abc import Container, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.dialects import SPLIT_LAYERS, respellings_in
from mcore_bridge.architecture.saved_args import describes_model
from mcore_bridge.checkpoints import args_file
from mcore_bridge.checkpoints.megatron_bridge.reading import model_args
from mcore_bridge.checkpoints.megatron_factors import FACTOR, TRAINED_WHOLE, WRAPPED, holds_only_an_adapter
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import run_config
from mcore_bridge.formats.torch_dist.reader import TorchDist
from mcore_bridge.lora.adapter import Adapter, Factor, values
from mcore_bridge.lora.alpha import recorded_by_nemo, require_alpha
from mcore_bridge.lora.megatron_names import rows_by_rank
from mcore_bridge.lora.patterns import endings
from mcore_bridge.lora.sites import Linear, Sites
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import RenamedStore, Store

_OF_A_TOWER = re.compile(r"vis(ion|ual)")  # Megatron-Bridge gives a tower a `decoder` too.
_ANOTHER_BASE = "The adapter was made for another base model; pass the right one with --model."


def is_adapter(saved: TorchDist) -> bool:
    return holds_only_an_adapter(saved.weights)


def saved_head_labels(saved: TorchDist) -> int | None:
    """The number of labels of a saved classification head.

    ms-swift records a classifier in args.json, and saves its head whole.
    """
    settings = args_file.read(saved.folder)
    return settings.get("num_labels") if settings.get("task_type") == "seq_cls" else None


def read_megatron_adapter(saved: TorchDist, sites: Sites, given: Mapping[str, Any]) -> Adapter:
    """Read a Megatron adapter.

    `given` holds the LoRA settings that the user named. They win over those in the checkpoint.
    """
    sites.model.arch.require_megatron()
    origin, swift = str(saved.folder), not any(".adapter." in name for name in saved.weights.tensors)
    settings, records = _settings(saved, given, swift)
    layout = replace(Layout.detect([], saved.weights.tensors), singleton=False)
    sites = _as_spelled(sites, saved, layout, swift)
    placement, used = Placement(sites.rules, layout), set()
    store = _without_prefix(saved.weights, {placement.place(linear.rule).name for linear in sites.linears}, sites)
    stored = {key: name for name in store.tensors if (key := _module_and_part(name))}
    factors: dict[Window, Factor] = {}
    shared_by_experts = set()
    for linear in sites.linears:
        place = placement.place(linear.rule)
        module = place.name.removesuffix(".weight")
        names = [stored.get((module, part)) for part in "AB"]
        if any(names) and not all(names):
            present, absent = (names[0], "B") if names[0] else (names[1], "A")
            raise BridgeError(f"{origin} has {present}, but not the lora_{absent} that goes with it.")
        if names[0] and names[1]:
            used.update(names)
            pair = _Pair(store, origin, linear, place, names[0], names[1])
            factors |= pair.factors(settings, swift)
            if pair.is_shared(pair.a_name):
                shared_by_experts.add(module.rpartition(".")[2])
    mtp = {site for linear in sites.linears if linear.in_mtp for site in linear.sites if site in factors}
    if not any(factors[site].b().any() for site in mtp):  # Mere filling, and peft would have no place for it.
        factors = {site: factor for site, factor in factors.items() if site not in mtp}
    if not sites.model.arch.mtp_layers:  # The adapter was laid out from a config that counts layers without weights.
        spare = {key: name for key, name in stored.items() if "mtp" in key[0].split(".")}
        if not any(values(store, name).any() for (_, part), name in spare.items() if part == "B"):
            used.update(spare.values())
    replaced, unused = _replaced(store, store.tensors.keys() - used, sites, layout, origin)
    if unused:
        raise BridgeError(
            f"{origin} holds {some_of(unused)}, which are not plain LoRA factors of this base model. DoRA and "
            f"canonical LoRA in Megatron's format are not supported. Otherwise: {_ANOTHER_BASE}"
        )
    dropout = settings.number("lora_dropout", 0.0)
    warnings = _of_split_experts(saved) if "linear_fc2" in shared_by_experts and not swift else []
    return Adapter(origin, factors, replaced, dropout=dropout, files=[*saved.files, *records], warnings=warnings)


def _of_split_experts(saved: TorchDist) -> list[str]:
    """Megatron-Bridge does not sum the ranks' parts of `A @ x` in a linear_fc2 adapter that all experts share."""
    config = saved.folder / run_config.FILES[0]
    args = model_args(config) if config.is_file() else {}
    ranks = args.get("expert_tensor_parallel_size") or args.get("tensor_model_parallel_size")
    if not isinstance(ranks, int) or ranks < 2:
        return []
    return [
        f"{config} gives an expert TP of {ranks}. There Megatron-Bridge 0.8 computes only a part of the experts' "
        "shared linear_fc2 adapter, so the output, which has all of B @ A, is not the model that was trained."
    ]


def _as_spelled(sites: Sites, saved: TorchDist, layout: Layout, swift: bool) -> Sites:
    """The sites with the keys and rows of the tool that saved the adapter."""
    names = [TRAINED_WHOLE.sub("", WRAPPED.sub("", name)) for name in saved.weights.tensors]
    shown = respellings_in(names)
    joined = sites.under(sites.model.spelled(shown, swift))
    if swift and not _has_places_for(joined, layout, saved.weights):  # It may lack the tensors that show the spelling.
        return sites.under(sites.model.in_dialect("swift"))
    if swift or SPLIT_LAYERS in shown or SPLIT_LAYERS not in sites.model.in_dialect("megatron-bridge").respellings:
        return joined
    split = sites.under(sites.model.spelled((*shown, SPLIT_LAYERS), swift))
    # Its versions differ in whether they split this model's layers, and an adapter lacks the norm that shows it.
    if (config := saved.folder / run_config.FILES[0]).is_file() and describes_model(args := model_args(config)):
        return split if args.get("hybrid_layer_pattern") else joined
    fitting = [option for option in (joined, split) if _has_places_for(option, layout, saved.weights)]
    if len(fitting) > 1:
        raise BridgeError(
            f"The names in {saved.folder} do not show whether a layer's attention and MLP count as one layer or as "
            f"two. Restore the {config.name} that Megatron-Bridge saved there."
        )
    return fitting[0] if fitting else joined


def _has_places_for(sites: Sites, layout: Layout, store: Store) -> bool:
    placement = Placement(sites.rules, layout)
    weights = {placement.place(linear.rule).name for linear in sites.linears}
    modules = map(_module_and_part, _without_prefix(store, weights, sites).tensors)
    return all(f"{module[0]}.weight" in weights for module in modules if module)


def _module_and_part(name: str) -> tuple[str, str] | None:
    if not (match := FACTOR.fullmatch(name)):
        return None
    # Megatron-Bridge's older shared expert adapter lacks the second `experts`.
    module = re.sub(r"\.mlp\.experts\.linear", ".mlp.experts.experts.linear", match[1])
    return module, match[2] or {"in": "A", "out": "B"}[match[3]]


def _without_prefix(store: Store, weights: Container[str], sites: Sites) -> Store:
    """The factors under the names that the base model's `weights` have, whatever the trainer put before them.

    An adapter of a vision model's language model alone lacks a prefix instead.
    """
    modules = (key[0] for key in map(_module_and_part, store.tensors) if key)
    module = next(modules, "")
    for ending, home in product(endings(module), ("", sites.rules[0].key_prefix)):
        prefix = module.removesuffix(ending)
        is_shared = all(name.startswith(prefix) for name in store.tensors) and not _OF_A_TOWER.search(prefix)
        if f"{home}{ending}.weight" in weights and is_shared:
            return RenamedStore(store, {home + name.removeprefix(prefix): name for name in store.tensors})
    return store


def _settings(saved: TorchDist, given: Mapping[str, Any], swift: bool) -> tuple[Config, list[Path]]:
    """The adapter's LoRA settings, and the files that were read for them alone."""
    recorded, files = ({}, []) if swift else recorded_by_nemo(saved.folder)
    layers = [saved.args, args_file.read(saved.folder), recorded, given]
    merged = {key: value for layer in layers for key, value in layer.items() if value is not None}
    require_alpha(merged.get("lora_alpha"), saved.folder)
    # The order of the rows is that of the ranks that saved them, whatever another file says.
    merged |= {key: saved.args.get(key) for key in ("tensor_model_parallel_size", "expert_tensor_parallel_size")}
    remedy = "Pass it as a flag, or restore the checkpoint's args."
    return Config(merged, f"The settings of {saved.folder}", remedy), files


@dataclass(frozen=True)
class _Pair:
    store: Store
    origin: str
    linear: Linear
    place: Window
    a_name: str
    b_name: str

    def factors(self, settings: Config, swift: bool) -> dict[Window, Factor]:
        rule, found = self.linear.rule, self.store.tensors[self.a_name]
        own_rank = found.shape[-2] if len(found.shape) > 1 else 1
        rank = settings.count("lora_rank", own_rank) if swift else own_rank
        rows, columns = rule.shape[::-1] if self.linear.is_embedding else rule.shape
        a, b = self._reader(self.a_name, (rank, columns), 1), self._reader(self.b_name, (rows, rank), 0)
        scale = settings.number("lora_alpha") / (math.sqrt(rank) if swift and settings.flag("use_rslora") else rank)
        if self.linear.is_embedding:
            return {self.linear.sites[0]: Factor(lambda: b().T, lambda: a().T, rank, scale, found.dtype, self.a_name)}
        stored_row = np.arange(rows)
        if swift and rule.gated:
            ranks = settings.count("tensor_model_parallel_size")
            ranks = ranks if rule.expert is None else settings.count("expert_tensor_parallel_size", ranks)
            if rows % (2 * ranks):
                raise BridgeError(
                    f"{self.origin}: {self.b_name} cannot have been saved by {ranks} ranks, as its args say."
                )
            stored_row = np.argsort(rows_by_rank(rows, ranks))

        def rows_of(site: Window) -> np.ndarray:
            return b()[stored_row[self.linear.rows(site)]]

        return {
            site: Factor(a, partial(rows_of, site), rank, scale, found.dtype, self.a_name) for site in self.linear.sites
        }

    def is_shared(self, name: str) -> bool:
        """Whether it is one factor for all experts."""
        return self.linear.rule.expert is not None and len(self.store.tensors[name].shape) == len(self.place.box) - 1

    def _reader(self, name: str, shape: tuple[int, int], outer_axis: int) -> Any:
        """A function that reads one factor.

        `outer_axis` is the one that is not the rank's. Megatron may have padded it, if it is the vocabulary.
        """
        found, leading = self.store.tensors[name].shape, len(self.place.box) - (3 if self.is_shared(name) else 2)
        expected = (*self.place.shape[:leading], *shape)
        if self.linear.rule.vocabulary and len(found) == 2 and shape[outer_axis] == self.linear.rule.shape[0]:
            found = tuple(min(size, shape[axis]) if axis == outer_axis else size for axis, size in enumerate(found))
        if found != expected:
            raise BridgeError(
                f"{self.origin}: {name} has shape {list(found)}, not {list(expected)}. Either its rank is not "
                f"{shape[1 - outer_axis]}, or the adapter was made for another base model."
            )
        box = (*self.place.box[:leading], *whole(shape))
        return lambda: values(self.store, name, box).reshape(shape)


def _replaced(store: Store, names: Set[str], sites: Sites, layout: Layout, origin: str) -> tuple[Store, list[str]]:
    """Those of the named tensors that were trained whole, under Hugging Face's names, and the names of the rest."""
    plain = {WRAPPED.sub("", name): name for name in sorted(names) if not TRAINED_WHOLE.search(name)}
    plain |= {TRAINED_WHOLE.sub("", name): name for name in sorted(names) if TRAINED_WHOLE.search(name)}
    whole_tensors = RenamedStore(store, plain)
    if not plain:
        return whole_tensors, []
    full = Placement(sites.rules, layout).correspondence(whole_tensors.tensors)
    links = [link for link in full.links if link.near.name in plain and link.far.name in sites.shapes]
    if unplaced := plain.keys() - {link.near.name for link in links}:
        return whole_tensors, sorted(plain[name] for name in unplaced)
    padding = [window for window in full.padding if window.name in plain]
    return Correspondence(links, padding).far_view(whole_tensors, f"{origin} (modules_to_save)"), []

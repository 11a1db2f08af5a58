"""A live model, with all its ranks, as a place that weights go into and come out of."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mcore_bridge.architecture.streams import HyperConnections
from mcore_bridge.checkpoints.megatron import common_state
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.checksum import Seen
from mcore_bridge.formats.huggingface import writer as huggingface_writer
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.formats.torch_dist.writer import ITERATION
from mcore_bridge.live.numbers import find_not_finite
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.live_plan import MARK, LivePlan
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import RenamedStore, Store, main_dtype
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.registry import Model
from mcore_bridge.transfer.checksums import finish_checksums
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.saver_staging import publish_megatron_save
from mcore_bridge.transforms.finite import Findings

with without_notices():
    from mcore_bridge.live import loading, lora, numbers, saving, shards
    from mcore_bridge.live.exchange import Exchange, Parameters, Step, received
    from mcore_bridge.live.holdings import Holding, gather_holdings
    from mcore_bridge.live.live_layout import Headers, LiveLayout, require_same_rows
    from mcore_bridge.lora.in_memory import rules_in_memory
    from mcore_bridge.modeling.inputs import CheckedModel
    from mcore_bridge.modeling.model import MADE_IN_FLOAT32, torch_dtype
    from mcore_bridge.modeling.ranks import world

BUCKET_BYTES = 256 << 20


@dataclass(frozen=True)
class Destination:
    delivery: Delivery
    companions: Sequence[OutputFile]


@dataclass
class _Plans:
    """The plans that were made for one model.

    Valid for as long as the parameters keep their names, shapes and dtypes.
    """

    model: Model
    signature: list[Any]
    holdings: list[Holding]  # without the adapter
    layout: LiveLayout
    factors: LiveLayout | None  # of the adapter, if there is one
    in_memory: LiveLayout | None = None
    exchanges: dict[Any, Exchange] = field(default_factory=dict)


_plans: WeakKeyDictionary[Any, _Plans] = WeakKeyDictionary()


class LiveModel:
    """A running model, seen as tensors to load or to export.

    Made anew for each call, so that it sees the parameters where they are now. All of it is collective.
    """

    def __init__(self, model: Model, models: Any) -> None:
        self.model, self._ranks = model, world()
        wrapped = shards.as_list(models)
        self.chunks = [shards.unwrap(chunk) for chunk in wrapped]
        self.tensors: dict[shards.Name, torch.Tensor] = {}
        if not all(self._ranks.each(self._look)):
            _plans[self.chunks[0]] = self._plan()
        self._plans = _plans[self.chunks[0]]
        self.layout = self._plans.layout
        shards.finish_parameter_gather(wrapped)

    @property
    def lora(self) -> LivePlan | None:
        factors = getattr(self.chunks[0], lora.ATTRIBUTE, None)
        return None if factors is None else factors.plan

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))

    def _plan(self) -> _Plans:
        found = gather_holdings(self._ranks.on_all(lambda: shards.find_shards(self.chunks)), self._ranks)
        base, factors = (
            [Holding(ranks, [s for s in own if (MARK in s.key) == adapter]) for ranks, own in found]
            for adapter in (False, True)
        )
        adapter = LiveLayout(self.lora.rules, factors, self._ranks.rank) if self.lora else None
        return _Plans(self.model, self._signature(), base, self._lay_out(self.model.rules, base), adapter)

    def _lay_out(self, rules: Sequence[Rule], holdings: Sequence[Holding]) -> LiveLayout:
        layout = LiveLayout(rules, holdings, self._ranks.rank)
        if not isinstance(self.chunks[0], CheckedModel):  # In one that we built, each dtype is meant.
            layout.export_in_main_dtype(MADE_IN_FLOAT32)
        if any(isinstance(block, HyperConnections) and not block.wide_matrices for block in self.model.arch.blocks):
            layout.export_in_main_dtype((".mapping_proj.weight",))  # Megatron holds them in float32 regardless.
        return layout

    def layout_for(self, fused_experts: bool) -> LiveLayout:
        """With the names of the files, or with those of transformers 5's modules."""
        if not fused_experts:
            return self.layout
        if self._plans.in_memory is None:
            self._plans.in_memory = self._lay_out(rules_in_memory(self.model), self._plans.holdings)
        return self._plans.in_memory

    def _look(self) -> bool:
        """Take hold of the parameters, and tell whether the plans for them still hold."""
        require_same_rows(self.model.arch, self.chunks[0].config)
        self.tensors = shards.tensors_of(self.chunks)
        plans = _plans.get(self.chunks[0])
        return plans is not None and plans.model is self.model and plans.signature == self._signature()

    def _signature(self) -> list[Any]:
        return [(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]

    def load(self, weights: Store, origin: str, keep_dtypes: bool = False) -> list[str]:
        """Fill the model from `weights`, which has Hugging Face names. Returns what its checksums warn of.

        With `keep_dtypes` the parameters take the dtypes that it has.
        """
        source = self._ranks.on_all(lambda: self.layout.correspondence.near_view(weights, origin))
        for shard in self.layout.local if keep_dtypes else ():
            parameter = self.tensors[shard.parameter]
            parameter.data = parameter.data.to(torch_dtype(source.tensors[shard.key].dtype.name))
        with (seen := Seen()).watching():
            self._ranks.on_all(
                lambda: loading.fill(self.layout.local, self.tensors, source, self.layout.correspondence)
            )
        return finish_checksums(seen, self._ranks)

    def gather(
        self,
        wanted: Sequence[Sequence[str]] | None,
        device: torch.device | None,
        dtype: DType | None,
        bucket: int,
        quantised: Collection[str] = (),
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Bring whole tensors to the ranks that want them.

        `wanted` lists each rank's tensors. None means all, on every rank.

        Values that `dtype`, or FP8 for the `quantised` tensors, cannot hold are refused before any tensor moves.
        """
        return received(self.steps(self.layout, wanted, device, dtype, bucket, quantised))

    def steps(
        self,
        layout: LiveLayout,
        wanted: Sequence[Sequence[str]] | None,
        device: torch.device | None,
        dtype: DType | None,
        bucket: int,
        quantised: Collection[str] = (),
    ) -> Iterator[Step]:
        """As `gather`, for either layout, and with the names of what other ranks get."""
        parameters, carried = self.exportable(layout, dtype, quantised)
        key = layout, wanted and tuple(map(tuple, wanted)), bucket, dtype if carried else None
        if key not in self._plans.exchanges:
            self._plans.exchanges[key] = Exchange.of(layout, wanted, bucket, self._ranks, carried)
        return self._plans.exchanges[key].run(parameters, device or self.device, layout.exported_as(dtype))

    def exportable(
        self, layout: LiveLayout, dtype: DType | None, quantised: Collection[str] = ()
    ) -> tuple[Parameters, dict[str, DType]]:
        """The parameters, checked and with the adapter merged, and the keys that merging gives another dtype."""
        if self.layout.correspondence.zeros:
            self._ranks.on_all(self._require_zero_biases)
        plain = {name: tensor.detach() for name, tensor in self.tensors.items()}
        adapted = self.lora.changed_keys if self.lora else set()
        adapters = {
            shard.parameter: getattr(self.chunks[shard.parameter[0]], lora.ATTRIBUTE)
            for shard in (self.layout.local if adapted else ())
            if shard.key in adapted
        }
        if dtype or adapted or quantised:
            self._ranks.on_all(lambda: numbers.require_exportable(layout, plain, adapters, dtype, quantised))
        carried = dict.fromkeys(adapted, dtype) if dtype else {}  # So that a merged weight is rounded only once.
        return _merging(plain, adapters, dtype) if adapted else plain.__getitem__, carried

    def add_lora(self, settings: Mapping[str, Any]) -> None:
        if self.lora:
            raise BridgeError("The model already has an adapter. Build another model for another one.")
        plan = LivePlan(self.model, settings, Layout.detect(self.model.rules, self.layout.tensors).local)
        self._ranks.on_all(lambda: lora.require_supported(self.chunks, plan))
        lora.attach(self.chunks, self.layout.local, plan, self._ranks.first(torch.initial_seed) % (1 << 62))

    def _adapter_parts(self) -> tuple[LivePlan, LiveLayout]:
        if not (self.lora and self._plans.factors):
            raise BridgeError("peft_format=True needs a model with an adapter. Call add_lora first.")
        return self.lora, self._plans.factors

    def load_adapter(self, read: Callable[[Sites], Adapter]) -> None:
        plan, factors = self._adapter_parts()

        def work() -> None:
            adapter = read(plan.sites)
            values = plan.factors_of(adapter)
            own = RenamedStore(values, {name: name for name in factors.exported})
            kept = {target.factor_key("A") for target in plan.left_out(adapter)}  # Two zero factors would never train.
            local = [shard for shard in factors.local if shard.key not in kept]
            source = factors.correspondence.near_view(own, adapter.origin)
            loading.fill(local, self.tensors, source, factors.correspondence)
            if plan.saved_names:
                whole = self.layout.correspondence
                links = [link for link in whole.links if link.far.name in plan.saved_names]
                padding = [window for window in whole.padding if window.name in plan.trained_whole]
                source = Correspondence(links, padding).near_view(adapter.replaced, adapter.origin)
                trained = [shard for shard in self.layout.local if shard.key in plan.trained_whole]
                loading.fill(trained, self.tensors, source, whole)

        self._ranks.on_all(work)

    def gather_adapter(self, rank0_only: bool) -> Adapter | None:
        """The whole adapter, on the CPU. An adapter is small beside its model."""
        plan, factors = self._adapter_parts()
        gathered: dict[str, torch.Tensor] = {}
        plain = {name: tensor.detach() for name, tensor in self.tensors.items()}
        for layout, names in ((factors, list(factors.exported)), (self.layout, plan.saved_names)):
            if names and (key := (layout, rank0_only)) not in self._plans.exchanges:
                wanted = [names if rank == 0 or not rank0_only else [] for rank in range(self._ranks.size)]
                self._plans.exchanges[key] = Exchange.of(layout, wanted, BUCKET_BYTES, self._ranks, {})
            if names:
                steps = self._plans.exchanges[key].run(plain.__getitem__, torch.device("cpu"), layout.exported)
                gathered.update(received(steps))
        return plan.adapter_of(loading.TensorStore(gathered)) if gathered else None

    def adapter_outline(self) -> Adapter | None:
        """An adapter whose tensors for peft have the shapes of this one's. Its values mean nothing."""
        plan, factors = self._adapter_parts()
        if any(target.linear.parameter_in_memory and len(target.groups) > 1 for target in plan.targets.values()):
            # An expert's gate and up share rows of peft's lora_A if theirs are equal, so the values decide.
            return self.gather_adapter(rank0_only=False)
        return plan.adapter_of(Headers({**factors.exported, **self.layout.exported}))

    def not_finite(self) -> dict[str, str]:
        """The weights and the adapter's factors that hold NaN or Inf on any rank."""

        def own() -> Findings:
            findings = Findings()
            for layout in filter(None, (self.layout, self._plans.factors if self.lora else None)):
                find_not_finite(layout, self.tensors, findings)
            return findings

        return Findings.pooled(self._ranks.each(own)).by_tensor()

    def _require_zero_biases(self) -> None:
        for shard in self.layout.local_zeros():
            if shard.of(self.tensors[shard.parameter]).any():
                raise BridgeError(f"{shard.key} is not zero, but the Hugging Face model has no such bias.")

    def save_huggingface(self, to: Destination, max_shard_size: int, dtype: DType | None) -> None:
        tensors = self.layout.exported_as(dtype)
        output = huggingface_writer.lay_out(tensors, to.companions, max_shard_size, self._ranks.size)
        wanted = [saving.tensors_in(files) for files in to.delivery.shares(output)]
        arrivals = self.gather(wanted, torch.device("cpu"), dtype, BUCKET_BYTES)
        to.delivery.write(output, lambda writer: saving.write_arriving(writer, tensors, arrivals))

    def own_layout(self) -> Layout:
        """The names under which this very model would ask for a checkpoint."""
        stacked = self.model.arch.uniform_layers and not isinstance(self.chunks[0].config.moe_layer_freq, list)
        local = self.chunks[0].config.transformer_impl == "local"
        return Layout(
            stacked, Layout.detect(self.model.rules, self.layout.tensors).local if self.model.arch.moe else local
        )

    def save_megatron(self, to: Destination, layout: Layout) -> None:
        common = common_state(self.model.arch, main_dtype(self.layout.tensors).name, layout)
        placement = Placement(self.model.rules, layout)

        def save(folder: Path) -> None:
            saving.save_sharded(self.chunks, folder, placement, common, to.delivery.folder)

        publish_megatron_save(save, to.delivery, ITERATION, to.companions)


def _merging(
    plain: Mapping[shards.Name, torch.Tensor], adapters: Mapping[shards.Name, Any], dtype: DType | None
) -> Parameters:
    @lru_cache(maxsize=2)  # Consecutive pieces come from few parameters: gate, up and down of one expert after another.
    def merged(name: shards.Name) -> torch.Tensor:
        return adapters[name].merged(name[1], plain[name], torch_dtype(dtype.name) if dtype else plain[name].dtype)

    return lambda name: merged(name) if name in adapters else plain[name]

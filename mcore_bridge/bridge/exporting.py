"""What the exports of a `Bridge` do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import torch

from mcore_bridge.bridge.subject import Subject, as_dtype
from mcore_bridge.checkpoints.quantised import quantiser_for
from mcore_bridge.errors import BridgeError
from mcore_bridge.live import batches as batching
from mcore_bridge.live import four_bits, fp8, loading
from mcore_bridge.live.changes import Change, Feed, export_changes
from mcore_bridge.live.exchange import Step, received
from mcore_bridge.live.live_layout import Headers
from mcore_bridge.live.live_model import BUCKET_BYTES, LiveModel
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.peft_writer import to_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.store import Store, TensorInfo
from mcore_bridge.modeling.model import torch_dtype
from mcore_bridge.modeling.ranks import world
from mcore_bridge.sizes import parse_size
from mcore_bridge.transforms.cast import CastStore

Named = tuple[str, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Form:
    """The tensors that an export is to yield, as the caller spelled it."""

    peft_format: bool = False
    dtype: str | torch.dtype | None = None
    quant_method: str | None = None
    fused_experts: bool = False


@dataclass(frozen=True, kw_only=True)
class Route:
    """Where they go, and in what portions."""

    device: str | torch.device | None = None
    rank0_only: bool = False
    bucket_size: int | str = BUCKET_BYTES

    @property
    def target(self) -> torch.device | None:
        return None if self.device is None else torch.device(self.device)

    @property
    def bucket(self) -> int:
        return parse_size(self.bucket_size, "bucket_size")


def weights(subject: Subject, models: Any, form: Form, route: Route) -> Iterator[Named]:
    _agree(form, route)
    yield from received(_steps(subject, LiveModel(subject.model, models), form, route))


def batches(subject: Subject, models: Any, size: int | str, options: Mapping[str, Any]) -> Iterator[list[Named]]:
    """A rank that gets no tensors gets an empty list for each batch, so the caller's loop may hold collectives."""
    form, route, limit = world().on_all(lambda: (*_parsed(options), parse_size(size, "batch_size")))
    _agree(form, route, batch_size=limit)
    live = LiveModel(subject.model, models)
    steps = _steps(subject, live, form, route)
    for names in batching.batches(_outline(subject, live, form), limit):
        yield list(received(islice(steps, len(names))))


def describe(subject: Subject, models: Any, options: Mapping[str, Any]) -> list[tuple[str, torch.Size, torch.dtype]]:
    form, route = world().on_all(lambda: _parsed(options))
    _agree(form, route)
    outline = _outline(subject, LiveModel(subject.model, models), form)
    return [(name, torch.Size(info.shape), torch_dtype(info.dtype.name)) for name, info in outline.items()]


def changes(subject: Subject, models: Any, form: Form, route: Route, from_scratch: bool) -> Iterator[Change]:
    _agree(form, route)
    live = LiveModel(subject.model, models)
    feed = Feed(live.layout_for(form.fused_experts), as_dtype(form.dtype), route.rank0_only)
    parameters, target = live.exportable(feed.layout, feed.dtype)[0], route.target or live.device
    # Not a generator, which would keep the last merged parameters alive.
    return export_changes(live.chunks[0], feed, parameters, world(), target, route.bucket, from_scratch)


def _parsed(options: Mapping[str, Any]) -> tuple[Form, Route]:
    of_form, of_route = ([field.name for field in fields(kind)] for kind in (Form, Route))
    if unknown := [name for name in options if name not in (*of_form, *of_route)]:
        raise BridgeError(f"{unknown[0]} is no option of an export. Those are {', '.join(of_form + of_route)}.")
    form, route = ({name: options[name] for name in own if name in options} for own in (of_form, of_route))
    return Form(**form), Route(**route)


def _agree(form: Form, route: Route, **more: Any) -> None:
    """Refuse bad options, and those that differ between ranks, which would then mistake one another's bytes."""

    def settled() -> dict[str, Any]:
        if form.quant_method not in (None, "fp8", "int4", "mxfp4") or (form.quant_method and form.peft_format):
            raise BridgeError(
                f"quant_method is {form.quant_method!r}. Only whole weights can be quantised, and only to fp8, "
                "int4 or mxfp4."
            )
        if form.quant_method and form.fused_experts:
            raise BridgeError(
                "A quantised export has the names and shapes of the checkpoint, and fused_experts those of "
                "transformers' plain modules. Leave out one of quant_method and fused_experts."
            )
        try:
            _ = route.target
        except (RuntimeError, TypeError) as error:
            raise BridgeError(f"device is {route.device!r}; give one such as 'cpu' or 'cuda:0'.") from error
        shared = {"dtype": as_dtype(form.dtype), "bucket_size": route.bucket, "rank0_only": route.rank0_only}
        return vars(form) | shared | more

    first, *others = world().each(settled)
    for rank, own in enumerate(others, 1):
        if name := next((name for name in first if own.get(name) != first[name]), None):
            raise BridgeError(
                f"{name} is {first[name]} on rank 0 and {own.get(name)} on rank {rank}. Pass the same on every rank."
            )


def _steps(subject: Subject, live: LiveModel, form: Form, route: Route) -> Iterator[Step]:
    if form.peft_format:
        return _peft_steps(subject, live, form, route)
    layout, dtype = live.layout_for(form.fused_experts), as_dtype(form.dtype)
    wanted = [batching.in_order(layout.exported)] if route.rank0_only else None
    if not form.quant_method:
        return live.steps(layout, wanted, route.target, dtype, route.bucket)
    chosen, _, target, _ = quantiser_for(subject.model, form.quant_method)
    target(plain := Headers(layout.exported_as(dtype)), chosen)  # It refuses a shape before any tensor moves.
    steps = live.steps(layout, wanted, route.target, dtype, route.bucket, chosen)
    if form.quant_method == "fp8":
        return fp8.quantised(steps, chosen)
    return four_bits.on_host(steps, plain, chosen, target)


def _outline(subject: Subject, live: LiveModel, form: Form) -> dict[str, TensorInfo]:
    """What `_steps` yields, in its order."""
    if form.peft_format:
        store = _peft_store(subject, live.adapter_outline(), form)
    else:
        store = Headers(live.layout_for(form.fused_experts).exported_as(as_dtype(form.dtype)))
        if form.quant_method:
            quantiser = quantiser_for(subject.model, form.quant_method)
            store = quantiser.target(store, quantiser.chosen)
    return {name: store.tensors[name] for name in batching.in_order(store.tensors)}


def _peft_steps(subject: Subject, live: LiveModel, form: Form, route: Route) -> Iterator[Step]:
    adapter = live.gather_adapter(route.rank0_only)

    def read() -> dict[str, torch.Tensor]:
        store = _peft_store(subject, adapter, form)
        return {name: loading.tensor_of(store, name) for name in batching.in_order(store.tensors)}

    whole = world().on_all(read)
    for name in world().first(lambda: list(whole)) if route.rank0_only else list(whole):
        yield name, whole.pop(name).to(route.target or live.device) if adapter else None


def _peft_store(subject: Subject, adapter: Adapter | None, form: Form) -> Store:
    store = to_peft(adapter, Sites(subject.model), subject.name)[0] if adapter else Headers({})
    return CastStore(store, dtype) if (dtype := as_dtype(form.dtype)) else store

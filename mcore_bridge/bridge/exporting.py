"""What the exports of a `Bridge` do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mcore_bridge.bridge.subject import Subject, as_dtype
from mcore_bridge.checkpoints.quantised import fp8_matrices
from mcore_bridge.errors import BridgeError
from mcore_bridge.live import fp8, loading
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.peft_writer import to_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.modeling.ranks import world
from mcore_bridge.sizes import parse_size
from mcore_bridge.transforms.cast import CastStore


@dataclass(frozen=True, kw_only=True)
class Form:
    """The tensors that an export is to yield, as the caller spelled it."""

    peft_format: bool = False
    dtype: str | torch.dtype | None = None
    quant_method: str | None = None


@dataclass(frozen=True, kw_only=True)
class Route:
    """Where they go, and in what portions."""

    device: str | torch.device | None
    rank0_only: bool
    bucket_size: int | str


def weights(subject: Subject, models: Any, form: Form, route: Route) -> Iterator[tuple[str, torch.Tensor]]:
    peft_format, dtype, quant_method = form.peft_format, form.dtype, form.quant_method
    device, rank0_only, bucket_size = route.device, route.rank0_only, route.bucket_size
    live, target = LiveModel(subject.model, models), None if device is None else torch.device(device)
    if quant_method not in (None, "fp8") or (quant_method and peft_format):
        raise BridgeError(f"quant_method is {quant_method!r}. Only whole weights can be quantised, and only to fp8.")
    if peft_format:
        adapter = live.gather_adapter(rank0_only)
        whole = world().on_all(lambda: _peft_tensors(subject, adapter, as_dtype(dtype)))
        yield from ((name, whole.pop(name).to(target or live.device)) for name in list(whole))
        return
    wanted = [list(live.layout.exported), *[[]] * (world().size - 1)] if rank0_only else None
    chosen = fp8_matrices(subject.model)[0] if quant_method else ()
    tensors = live.gather(wanted, target, as_dtype(dtype), parse_size(bucket_size, "bucket_size"), chosen)
    yield from fp8.quantised(tensors, chosen)


def _peft_tensors(subject: Subject, adapter: Adapter | None, dtype: DType | None) -> dict[str, torch.Tensor]:
    if adapter is None:
        return {}
    store = to_peft(adapter, Sites(subject.model), subject.name)[0]
    store = CastStore(store, dtype) if dtype else store
    return {name: loading.tensor_of(store, name) for name in store.tensors}

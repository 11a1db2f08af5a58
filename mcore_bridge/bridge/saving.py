"""What the saves of a `Bridge` do."""

import logging
import warnings
from typing import Any

import torch

from mcore_bridge.bridge.subject import Subject, as_dtype
from mcore_bridge.checkpoints import args_file, huggingface
from mcore_bridge.formats.paths import PathName, absolute
from mcore_bridge.live.live_layout import changed_settings
from mcore_bridge.live.live_model import Destination, LiveModel
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.outputs import lay_out_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import main_dtype
from mcore_bridge.modeling.ranks import world
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.ranks import Ranks


def save_weights(
    subject: Subject,
    models: Any,
    out_dir: PathName,
    peft_format: bool,
    max_shard_size: int | str,
    dtype: str | torch.dtype | None,
    exist_ok: bool,
) -> None:
    live, cast = LiveModel(subject.model, models), as_dtype(dtype)
    if peft_format:
        adapter = live.gather_adapter(rank0_only=True)
        world().first(lambda: _save_adapter(subject, adapter, _delivery(subject, out_dir, exist_ok, Ranks()), cast))
        return
    for message in subject.model.family.output_warnings(subject.model.arch) if world().rank == 0 else ():
        warnings.warn(message, stacklevel=3)
    destination = _destination(subject, live, out_dir, cast or main_dtype(live.layout.tensors), exist_ok)
    live.save_huggingface(destination, parse_size(max_shard_size, "max_shard_size"), cast)
    _announce(destination.delivery)


def _save_adapter(subject: Subject, adapter: Adapter | None, delivery: Delivery, dtype: DType | None) -> None:
    assert adapter is not None
    store, output = lay_out_peft(
        adapter, Sites(subject.model), {"model": subject.name, "model_revision": subject.revision}, dtype
    )
    delivery.write(output, lambda writer: writer.write(store, None))
    _announce(delivery)


def save_checkpoint(subject: Subject, models: Any, out_dir: PathName, exist_ok: bool) -> None:
    live = LiveModel(subject.model, models)
    destination = _destination(subject, live, out_dir, main_dtype(live.layout.tensors), exist_ok)
    live.save_megatron(destination, live.own_layout())
    _announce(destination.delivery)


def _destination(subject: Subject, live: LiveModel, out_dir: PathName, dtype: DType, exist_ok: bool) -> Destination:
    if changed := changed_settings(subject.model.arch, live.chunks[0].config):
        message = f"The model has {'; '.join(changed)}. The config saved in {out_dir} does not say so: edit it."
        warnings.warn(message, stacklevel=4)
    settings: dict[str, Any] = {"model": subject.name, "model_revision": subject.revision, "tuner_type": "full"}
    if head := subject.model.arch.head:
        settings |= {"task_type": "seq_cls", "num_labels": head.labels}
    files = world().on_all(lambda: huggingface.companion_files(subject.description, dtype, assets=subject.assets()))
    return Destination(_delivery(subject, out_dir, exist_ok, world()), [*files, args_file.lay_out({}, settings)])


def _delivery(subject: Subject, out_dir: PathName, exist_ok: bool, ranks: Ranks) -> Delivery:
    return Delivery(absolute(out_dir, to_be_made=True), subject.provenance, None, exist_ok, ranks)


def _announce(delivery: Delivery) -> None:
    """A save that replaces the last one is routine, so that goes to the log. A leftover is a warning."""
    if delivery.ranks.rank == 0:
        for note in delivery.replacement.notes(delivery.folder):
            logging.getLogger("mcore_bridge").info(note)
        for message in delivery.warnings:
            warnings.warn(message, stacklevel=4)

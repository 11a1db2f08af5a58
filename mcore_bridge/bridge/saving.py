"""What the saves of a `Bridge` do."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import torch

from mcore_bridge.bridge.subject import Base, Subject, as_dtype
from mcore_bridge.checkpoints import args_file, huggingface
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.huggingface.hub import is_hub_id, split_revision
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.paths import PathName, absolute, path_of
from mcore_bridge.formats.torch_dist.folders import is_iteration
from mcore_bridge.live.live_layout import changed_settings
from mcore_bridge.live.live_model import BUCKET_BYTES, Destination, LiveModel
from mcore_bridge.live.loading import TensorStore
from mcore_bridge.live.sampling import sample_of
from mcore_bridge.lora.outputs import lay_out_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import Store, main_dtype
from mcore_bridge.modeling.ranks import world
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transforms.finite import warnings_of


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
        laid_out = lay_out_adapter(subject, live, base_of(subject, live), cast)
        world().first(lambda: _save_adapter(laid_out, _delivery(subject, out_dir, exist_ok, Ranks())))
        warn_of_not_finite(live, out_dir)
        return
    for message in subject.model.family.output_warnings(subject.model.arch) if world().rank == 0 else ():
        warnings.warn(message, stacklevel=3)
    destination = _destination(subject, live, out_dir, cast or main_dtype(live.layout.tensors), exist_ok)
    live.save_huggingface(destination, parse_size(max_shard_size, "max_shard_size"), cast)
    _announce(destination.delivery)
    warn_of_not_finite(live, out_dir)


def lay_out_adapter(subject: Subject, live: LiveModel, base: Base, dtype: DType | None) -> tuple[Store, Output] | None:
    """The files of the model's adapter, on rank 0."""
    adapter, sites, ranks = live.gather_adapter(rank0_only=True), Sites(subject.model), world()
    tables = _untrained_new_rows(subject, live, sites)
    wanted = [tables, *[[]] * (ranks.size - 1)]
    whole = TensorStore(dict(live.gather(wanted, torch.device("cpu"), None, BUCKET_BYTES)) if tables else {})

    def lay_out() -> tuple[Store, Output] | None:
        if adapter is None:
            return None
        store, output = lay_out_peft(replace(adapter, saved_base=whole), sites, _base_settings(subject, base), dtype)
        own = subject.description.edited
        tokenizer = [file for file in subject.assets() if file.name in own] if own else []
        return store, replace(output, files=[*output.files, *tokenizer])

    return ranks.on_all(lay_out)


def _untrained_new_rows(subject: Subject, live: LiveModel, sites: Sites) -> list[str]:
    """The tables that an adapter must carry whole, as peft's does: neither it nor its base has all of their rows."""
    assert live.lora is not None
    arch, plan = subject.model.arch, live.lora
    new = set(range(subject.grown_from or arch.vocab_size, arch.vocab_size))
    covered = {own.name for own in plan.tokens.values() if new <= set(own.indices)}.union(plan.saved_names)
    return [name for name in sites.by_token if new and name in live.layout.exported and name not in covered]


def base_of(subject: Subject, live: LiveModel) -> Base:
    """The checkpoint that holds the model's frozen weights as they are now, if one is known to."""
    sample, loaded = sample_of(live), subject.bases.get(live.chunks[0])
    if loaded is None:
        return Base(subject.name, sample)
    return Base(None if sample.differing(loaded.sample) else loaded.name, sample)


def _base_settings(subject: Subject, base: Base) -> dict[str, Any]:
    """How an adapter's args.json names the weights that it was trained on."""
    named = {"model": subject.name, "model_revision": subject.revision}
    if base.name is None:
        warnings.warn(
            f"The adapter names {subject.name} as its base, but its frozen weights came from memory or have changed "
            "since they were loaded. If they differ, save them before add_lora, and load that save.",
            stacklevel=2,
        )
    elif split_revision(base.name)[0] != subject.name:
        path = path_of(base.name)
        is_plain = is_hub_id(base.name) or ((path / CONFIG).exists() and not is_iteration(path))
        named |= dict(zip(named, split_revision(base.name), strict=True)) if is_plain else {"mcore_model": base.name}
    return named | {args_file.BASE_SAMPLE: base.sample.as_json}


def _save_adapter(laid_out: tuple[Store, Output] | None, delivery: Delivery) -> None:
    assert laid_out is not None
    store, output = laid_out
    delivery.write(output, lambda writer: writer.write(store, None))
    _announce(delivery)


def save_checkpoint(subject: Subject, models: Any, out_dir: PathName, exist_ok: bool) -> None:
    live = LiveModel(subject.model, models)
    if live.lora:
        raise BridgeError(
            "This model has an adapter. Give an iteration, or save it with save_weights: merged, or with "
            "peft_format=True."
        )
    destination = _destination(subject, live, out_dir, main_dtype(live.layout.tensors), exist_ok)
    destination = replace(destination, delivery=replace(destination.delivery, by_saver=True))
    live.save_megatron(destination, live.own_layout())
    _announce(destination.delivery)
    warn_of_not_finite(live, out_dir)


def _destination(subject: Subject, live: LiveModel, out_dir: PathName, dtype: DType, exist_ok: bool) -> Destination:
    return Destination(_delivery(subject, out_dir, exist_ok, world()), companions(subject, live, out_dir, dtype))


def companions(subject: Subject, live: LiveModel, out_dir: PathName, dtype: DType) -> list[OutputFile]:
    """The config, the tokenizer and the like."""
    if changed := changed_settings(subject.model.arch, live.chunks[0].config):
        message = f"The model has {'; '.join(changed)}. The config saved in {out_dir} does not say so: edit it."
        warnings.warn(message, stacklevel=4)
    settings: dict[str, Any] = {"model": subject.name, "model_revision": subject.revision, "tuner_type": "full"}
    if head := subject.model.arch.head:
        settings |= {"task_type": "seq_cls", "num_labels": head.labels}
    files = world().on_all(lambda: huggingface.companion_files(subject.description, dtype, assets=subject.assets()))
    return [*files, args_file.lay_out({}, settings)]


def _delivery(subject: Subject, out_dir: PathName, exist_ok: bool, ranks: Ranks) -> Delivery:
    return Delivery(absolute(out_dir, to_be_made=True), subject.provenance, None, exist_ok, ranks)


def _announce(delivery: Delivery) -> None:
    """A save that replaces the last one is routine, so that goes to the log. A leftover is a warning."""
    if delivery.ranks.rank == 0:
        for note in delivery.replacement.notes(delivery.folder):
            logging.getLogger("mcore_bridge").info(note)
        for message in delivery.warnings:
            warnings.warn(message, stacklevel=4)


def warn_of_not_finite(live: LiveModel, place: object) -> None:
    """After the save and not in its way: a diverged model may be just what someone wants to look at."""
    found = live.not_finite()
    for message in warnings_of(found, f"The model that was saved to {place}") if world().rank == 0 else ():
        warnings.warn(message, stacklevel=4)

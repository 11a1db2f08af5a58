"""`Bridge`: Hugging Face weights into a live Megatron model, and out of it."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from mcore_bridge.architecture.differences import differing_settings, in_words
from mcore_bridge.checkpoints import args_file, huggingface
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.described import describe
from mcore_bridge.checkpoints.quantised import fp8_matrices
from mcore_bridge.checkpoints.settle import STRUCTURAL
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.checkpoints.transformers4 import with_older_tokenizer
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.cache import commits_of
from mcore_bridge.formats.huggingface.hub import at_revision, is_hub_id, split_revision
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.formats.paths import PathName, absolute
from mcore_bridge.live import building, fp8, loading
from mcore_bridge.live.live_layout import changed_settings
from mcore_bridge.live.live_model import BUCKET_BYTES, Destination, LiveModel
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.outputs import lay_out_peft
from mcore_bridge.lora.peft_writer import to_peft
from mcore_bridge.lora.sites import Sites
from mcore_bridge.lora.sources import SavedAdapter, merged, open_adapter
from mcore_bridge.mapping.dtypes import FLOAT32, DType, parse_float_dtype
from mcore_bridge.mapping.store import JoinedStore, Store, main_dtype
from mcore_bridge.modeling.model import torch_dtype as to_torch
from mcore_bridge.modeling.ranks import world
from mcore_bridge.sizes import parse_size
from mcore_bridge.transfer.agreement import require_agreement
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transforms.cast import CastStore

if TYPE_CHECKING:
    from peft import LoraConfig

_KEPT_BYTES = 100_000_000  # above any tokenizer, and below a data set that lies beside one


class Bridge:
    """One model's config, and the rules that follow from it. Make one with `from_pretrained`.

    `models` is always this rank's list of chunks, bare or wrapped. Every method but `from_pretrained`
    is collective: all ranks call it, and an error is raised on all.
    """

    def __init__(self, name: str, description: Description, dtype: DType, options: Mapping[str, Any]) -> None:
        self._name, self._revision = split_revision(name)
        self._commits = commits_of([Path(description.origin)]) if is_hub_id(name) else {}
        self._description, self._dtype, self._options = description, dtype, options
        self._model = description.model
        self._model.arch.require_megatron()
        self._provenance: dict[str, Any] = {"source": name, "source_format": "live model", "options": {}}
        self._provenance |= {"commits": self._commits} if self._commits else {}
        building.check_options(self._model, options)
        self._assets: list[OutputFile] | None = None
        try:
            self._keep_assets()
        except BridgeError as error:  # Loading and exporting need none of them.
            warnings.warn(f"{error} Until then, this model cannot be saved.", stacklevel=3)

    def _keep_assets(self) -> list[OutputFile]:
        """The tokenizer and the like, in memory: by the time of a save, their checkpoint may have been deleted."""
        if self._assets is None:
            account = Account()
            files = with_older_tokenizer(huggingface.copy_assets(self._description), account)
            for message in account.warnings:
                warnings.warn(message, stacklevel=2)
            self._assets = [file.in_memory() if file.size <= _KEPT_BYTES else file for file in files]
        gone = [file.copy_of for file in self._assets if file.copy_of and not file.copy_of.exists()]
        if gone:
            warnings.warn(
                f"Not saved, since it was too large to keep and is gone: {some_of(map(str, gone))}.", stacklevel=2
            )
        return [file for file in self._assets if file.copy_of not in gone]

    @classmethod
    def from_pretrained(
        cls,
        model: PathName,
        *,
        torch_dtype: str | torch.dtype | None = None,
        num_labels: int | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> "Bridge":
        """Reads only the config of `model`, a checkpoint or a hub id.

        `options` are fields of Megatron's `TransformerConfig`, such as the parallel sizes.
        `num_labels` puts a value or classification head in the place of the language-model head.
        `revision` is a hub id's branch, tag or commit. Loading from the same id then reads the same commit.
        """
        name, description, dtype = describe(_pinned(os.fspath(model), revision))
        dtype = _dtype(torch_dtype) or dtype
        return cls(name, description.with_head(num_labels) if num_labels else description, dtype, options)

    def build_model(self, **options: Any) -> list[Any]:
        """One `GPTModel` per virtual pipeline stage. `options` add to those of `from_pretrained`."""
        options = {**self._options, **options}
        switch = next((name for name in ("bf16", "fp16") if options.get(name)), None)
        dtype = _dtype(options.get("params_dtype") or switch) or self._dtype
        chunks = building.build_for_training(self._model, to_torch(dtype.name), options)
        for message in building.doubts(self._model) if world().rank == 0 else ():
            warnings.warn(message, stacklevel=2)
        return chunks

    def add_lora(self, models: Any, config: "LoraConfig") -> None:
        """Freeze the model and add trainable factors, in place. Call it before wrapping the model in DDP."""
        LiveModel(self._model, models).add_lora(config.to_dict())

    def load_weights(
        self,
        models: Any,
        source: PathName,
        *,
        peft_format: bool = False,
        skip: Sequence[str] = (),
        revision: str | None = None,
        lora_alpha: float | None = None,
    ) -> None:
        """Fill the model from a checkpoint of any format, or with `peft_format` its adapter from an adapter.

        `lora_alpha` is for factors whose files do not record it.
        If it has an optimizer, call `reload_model_params()` afterwards.
        """
        live, ranks, read = LiveModel(self._model, models), world(), Ledger()
        name = _pinned(os.fspath(source), revision or self._commits.get(os.fspath(source)))
        given = {} if lora_alpha is None else {"lora_alpha": lora_alpha}
        with read.blamed_first(), read.recording():
            if peft_format:
                live.load_adapter(lambda sites: self._adapter(name, sites, given))
                doubts = []
            else:
                doubts = self._load(live, name, skip, given)
        require_agreement(read, ranks, copies=True)
        ranks.on_all(read.require_unchanged)
        for message in doubts if ranks.rank == 0 else ():
            warnings.warn(message, stacklevel=2)

    def _load(self, live: LiveModel, source: str, skip: Sequence[str], given: Mapping[str, Any]) -> list[str]:
        """Returns the warnings."""
        dtype = main_dtype(live.layout.tensors)
        options = OpenOptions(
            fallback=self._description, skip=skip, dequantise_to=dtype.name, master_weights=dtype == FLOAT32
        )
        checkpoint = world().on_all(lambda: open_checkpoint(source, options))
        weights = world().on_all(lambda: self._fitted(checkpoint, given))
        return [*checkpoint.account.warnings, *live.load(weights, str(checkpoint.path))]

    def _adapter(self, name: str, sites: Sites, given: Mapping[str, Any]) -> Adapter:
        saved = open_adapter(name)
        if saved.beside.tensors:
            raise BridgeError(
                f"{name} comes with trained base tensors ({some_of(saved.beside.tensors, 3)}), which a live adapter "
                "cannot hold. Merge it with `mcore-bridge convert`, and load that."
            )
        adapter = saved.fit(sites, given)
        for message in adapter.doubts():
            warnings.warn(message, stacklevel=2)
        if adapter.saved_base.tensors:
            warnings.warn(
                f"Left out {some_of(adapter.saved_base.tensors)}, the adapter's copy of the base.", stacklevel=2
            )
        return adapter

    def _fitted(self, checkpoint: Checkpoint, given: Mapping[str, Any]) -> Store:
        if checkpoint.adapter:
            checkpoint = merged(checkpoint, [SavedAdapter(checkpoint.adapter)], given, None)
        arch, account, weights = self._model.arch, checkpoint.account, checkpoint.weights
        theirs = checkpoint.model.arch if checkpoint.known_description else arch
        theirs.require_megatron()
        differences = differing_settings(arch, replace(theirs, head=arch.head))  # A head shows in the tensors.
        for name, (ours, found) in differences.items():
            conflict = f"{checkpoint.path} has {name} = {in_words(found)}, but this model has {in_words(ours)}."
            if name in STRUCTURAL:
                raise BridgeError(conflict)
            account.warnings.append(f"{conflict} It will compute something else with the same weights.")
        if checkpoint.outside_model:
            account.warnings.append(
                f"Left out, as outside the language model: {some_of(checkpoint.outside_model.tensors)}."
            )
        if arch.head and not theirs.head:
            account.warnings.append(f"{checkpoint.path} is a language model, so the head starts untrained.")
            weights = account.skip(weights, {huggingface.HEAD} & weights.tensors.keys(), "replaced by the head")
            weights = JoinedStore(weights, loading.new_head(arch, main_dtype(weights.tensors)))
        return weights

    def export_weights(
        self,
        models: Any,
        *,
        peft_format: bool = False,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        quant_method: Literal["fp8"] | None = None,
        rank0_only: bool = False,
        bucket_size: int | str = BUCKET_BYTES,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors under their Hugging Face names, in the same order on every rank.

        Every rank must iterate to the end, also with `rank0_only`, where the others get nothing.
        By default the tensors have the parameters' device and dtype. Each is a copy of its own.
        An adapter is merged into them; with `peft_format` they are the adapter alone, under peft's names.
        A value that the dtype cannot hold is an error before the first tensor.
        """
        live, target = LiveModel(self._model, models), None if device is None else torch.device(device)
        if quant_method not in (None, "fp8") or (quant_method and peft_format):
            raise BridgeError(
                f"quant_method is {quant_method!r}. Only whole weights can be quantised, and only to fp8."
            )
        if peft_format:
            adapter = live.gather_adapter(rank0_only)
            whole = world().on_all(lambda: self._peft_tensors(adapter, _dtype(dtype)))
            yield from ((name, whole.pop(name).to(target or live.device)) for name in list(whole))
            return
        wanted = [list(live.layout.exported), *[[]] * (world().size - 1)] if rank0_only else None
        chosen = fp8_matrices(self._model)[0] if quant_method else ()
        tensors = live.gather(wanted, target, _dtype(dtype), parse_size(bucket_size, "bucket_size"), chosen)
        yield from fp8.quantised(tensors, chosen)

    def _peft_tensors(self, adapter: Adapter | None, dtype: DType | None) -> dict[str, torch.Tensor]:
        if adapter is None:
            return {}
        store = to_peft(adapter, Sites(self._model), self._name)[0]
        store = CastStore(store, dtype) if dtype else store
        return {name: loading.tensor_of(store, name) for name in store.tensors}

    def save_weights(
        self,
        models: Any,
        out_dir: PathName,
        *,
        peft_format: bool = False,
        max_shard_size: int | str = "5GB",
        dtype: str | torch.dtype | None = None,
        exist_ok: bool = False,
    ) -> None:
        """Write a complete Hugging Face folder. Each rank writes its share, and holds one tensor at a time.

        An adapter is merged into it. With `peft_format` the folder is the adapter alone, for peft to load.
        """
        live, cast = LiveModel(self._model, models), _dtype(dtype)
        if peft_format:
            adapter = live.gather_adapter(rank0_only=True)
            world().first(lambda: self._save_adapter(adapter, self._delivery(out_dir, exist_ok, Ranks()), cast))
            return
        for message in self._model.family.output_warnings(self._model.arch) if world().rank == 0 else ():
            warnings.warn(message, stacklevel=2)
        destination = self._destination(live, out_dir, cast or main_dtype(live.layout.tensors), exist_ok)
        live.save_huggingface(destination, parse_size(max_shard_size, "max_shard_size"), cast)
        _announce(destination.delivery)

    def _save_adapter(self, adapter: Adapter | None, delivery: Delivery, dtype: DType | None) -> None:
        assert adapter is not None
        store, output = lay_out_peft(
            adapter, Sites(self._model), {"model": self._name, "model_revision": self._revision}, dtype
        )
        delivery.write(output, lambda writer: writer.write(store, None))
        _announce(delivery)

    def save_checkpoint(self, models: Any, out_dir: PathName, *, exist_ok: bool = False) -> None:
        """Write the weights as torch_dist with megatron-core's own saver, beside the config and tokenizer."""
        live = LiveModel(self._model, models)
        destination = self._destination(live, out_dir, main_dtype(live.layout.tensors), exist_ok)
        live.save_megatron(destination, live.own_layout())
        _announce(destination.delivery)

    def _destination(self, live: LiveModel, out_dir: PathName, dtype: DType, exist_ok: bool) -> Destination:
        if changed := changed_settings(self._model.arch, live.chunks[0].config):
            message = f"The model has {'; '.join(changed)}. The config saved in {out_dir} does not say so: edit it."
            warnings.warn(message, stacklevel=3)
        settings: dict[str, Any] = {"model": self._name, "model_revision": self._revision, "tuner_type": "full"}
        if head := self._model.arch.head:
            settings |= {"task_type": "seq_cls", "num_labels": head.labels}
        files = world().on_all(
            lambda: huggingface.companion_files(self._description, dtype, assets=self._keep_assets())
        )
        return Destination(self._delivery(out_dir, exist_ok, world()), [*files, args_file.lay_out({}, settings)])

    def _delivery(self, out_dir: PathName, exist_ok: bool, ranks: Ranks) -> Delivery:
        return Delivery(absolute(out_dir, to_be_made=True), self._provenance, None, exist_ok, ranks)


def _pinned(name: str, revision: str | None) -> str:
    if revision is not None and not is_hub_id(name):
        raise BridgeError(f"revision is for a model on the hub, and {name} is a path. Leave it out.")
    return at_revision(name, revision)


def _announce(delivery: Delivery) -> None:
    """A save that replaces the last one is routine, so that goes to the log. A leftover is a warning."""
    if delivery.ranks.rank == 0:
        for note in delivery.replacement.notes(delivery.folder):
            logging.getLogger("mcore_bridge").info(note)
        for message in delivery.warnings:
            warnings.warn(message, stacklevel=3)


def _dtype(value: str | torch.dtype | None) -> DType | None:
    return None if value is None else parse_float_dtype(value, "dtype")

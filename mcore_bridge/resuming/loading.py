"""Reads an iteration into a live model and its optimizer. Each rank reads only the parts that it holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints.optimizer_state import BRIDGES_RECORD, MOMENTS, RECORD, Run, state_key
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.checksum import Seen
from mcore_bridge.formats.files import read_json
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.torch_dist.container import open_container
from mcore_bridge.formats.torch_dist.reader import is_training_state, read_common
from mcore_bridge.live import loading
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.live.shards import Name, Shard, find_shards
from mcore_bridge.mapping.boxes import intersect, whole
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.store import Store
from mcore_bridge.resuming import optimizers, random_state, record, schedules
from mcore_bridge.resuming.contents import Contents, current_sizes
from mcore_bridge.resuming.places import without_padding
from mcore_bridge.transfer.checksums import finish_checksums
from mcore_bridge.transfer.ranks import Ranks

_AS_THE_RUN = "Make the Bridge as the run did, with the same model, tokenizer and head."


class SavedIteration:
    def __init__(self, folder: Path) -> None:
        self.folder, self._container = folder, open_container(folder)
        version = read_common(self._container).get(record.VERSION_KEY)
        self._run = Run.read(folder / RECORD) if version is None and (folder / RECORD).exists() else None
        if self._run:
            self.record = self._of_a_conversion(self._run)
            return
        if version is None:
            raise BridgeError(
                f"{folder} was not saved by save_checkpoint with an iteration, so no run can go on from it. "
                "load_weights takes its weights, and a conversion with --to_mcore --optimizer_state makes it one."
            )
        if version != record.FORMAT_VERSION:
            raise BridgeError(
                f"{folder} has format version {version!r}, and this release reads {record.FORMAT_VERSION}. "
                "Upgrade mcore-bridge."
            )
        self.record = record.Record(**self._small(BRIDGES_RECORD))

    def _of_a_conversion(self, run: Run) -> record.Record:
        start = state_key(MOMENTS[0], "")
        return record.Record(
            iteration=run.position,
            sizes={},
            config=read_json(self.folder.parent / CONFIG),
            adapter=None,
            base=None,
            algorithms=["Adam"],
            steps={name.removeprefix(start): run.step for name in self._container.entries if name.startswith(start)},
            kinds=list(MOMENTS),
            loss_scale=None,
            scheduler={},
        )

    def _small(self, name: str) -> Any:
        return record.read(self._container.tensors([name])[0], name)

    def require_fit(self, live: LiveModel, optimizer: Any, scheduler: Any) -> None:
        saved, adapter = self.record, live.lora.meaning if live.lora else None
        if saved.adapter != adapter:
            advice = "Call add_lora with the run's own config first." if saved.adapter else "Call add_lora afterwards."
            had = "no" if saved.adapter is None else "another" if adapter else "an"
            raise BridgeError(f"The model that was saved in {self.folder} had {had} adapter. {advice}")
        for name, given, held in (
            ("optimizer", optimizer, saved.algorithms),
            ("scheduler", scheduler, saved.scheduler),
        ):
            if given is not None and held is None:
                raise BridgeError(f"{self.folder} was saved without its {name}. Leave that out, and it starts afresh.")
        if optimizer is not None and (others := optimizers.algorithms(optimizer) - set(saved.algorithms or ())):
            raise BridgeError(
                f"{self.folder} has the state of {some_of(saved.algorithms or ())}, and the optimizer is "
                f"{some_of(others)}. Make the same kind, or leave it out."
            )

    def load(self, live: LiveModel, optimizer: Any, scheduler: Any, ranks: Ranks) -> list[str]:
        """Returns the warnings."""
        with (seen := Seen()).watching():
            ranks.on_all(lambda: self._fill(live, optimizer))
        warnings = finish_checksums(seen, ranks)
        if scheduler is not None and (run := self._run):
            ranks.on_all(lambda: schedules.replay_schedule(scheduler, run))
        elif scheduler is not None:
            ranks.on_all(lambda: schedules.restore_scheduler(scheduler, self.record.scheduler or {}))
        if optimizer is not None and self._run:
            own = optimizers.other_settings(optimizer, self._run)
            warnings += dict.fromkeys(message for messages in ranks.gather(own) for message in messages)
        if self.record.sizes == current_sizes():
            ranks.on_all(lambda: random_state.restore(self._small(record.random_key(ranks.rank))))
        return warnings

    def _fill(self, live: LiveModel, optimizer: Any) -> None:
        contents = Contents(live, Layout.detect(live.model.rules, self._container.entries) if self._run else None)
        own = contents.by_parameter(find_shards(live.chunks))
        for shard in (shard for shards in own.values() for shard in shards):
            # Megatron's optimizer steps a float32 weight itself, so that must be the master.
            is_wide = optimizer is not None and shard.info.dtype.itemsize > 2
            key = self._master_key(contents, shard.key) if is_wide else contents.weight_key(shard.key)
            contents.parts.append(replace(shard, key=key))
        known = {place.name for place in contents.places.placement.places}
        if spare := [name for name in self._container.entries if name not in known and not is_training_state(name)]:
            raise BridgeError(f"{self.folder} has {some_of(spare)}, which this model lacks. {_AS_THE_RUN}")
        store = self._store_for(contents)  # Before the optimizer is touched.
        if optimizer is not None:
            self._add_state(live, contents, own, optimizer)
            store = self._store_for(contents)
        for part in contents.parts:
            if intersect(part.box, whole(part.info.shape)) != part.box:
                part.of(contents.tensors[part.parameter]).zero_()
        windows = (Window.of(name, info.shape) for name, info in store.tensors.items())
        plan = Correspondence([Link(window, window) for window in windows])  # for the names in an error
        loading.fill(without_padding(contents.parts), contents.tensors, store, plan)

    def _store_for(self, contents: Contents) -> Store:
        shapes = {part.key: part.info.shape for part in contents.parts}
        store = self._container.tensors(shapes.keys() & self._container.entries.keys())[0]
        if unfit := [n for n, shape in shapes.items() if n not in store.tensors or store.tensors[n].shape != shape]:
            raise BridgeError(f"{self.folder} lacks {some_of(unfit)}, or has other shapes there. {_AS_THE_RUN}")
        return store

    def _master_key(self, contents: Contents, key: str) -> str:
        master = state_key(optimizers.MASTER, key)
        return master if master in self._container.entries else contents.weight_key(key)

    def _add_state(self, live: LiveModel, contents: Contents, own: dict[Name, list[Shard]], optimizer: Any) -> None:
        saved, entries = self.record, self._container.entries
        for stepped in optimizers.find_stepped(optimizer, live.tensors):
            shards = own.get(stepped.parameter, [])
            if not shards or any(shard.key not in saved.steps for shard in shards):
                raise BridgeError(
                    f"The optimizer trains {stepped.parameter[1]}, and the one in {self.folder} did not. Freeze the "
                    "same parameters, or leave the optimizer out."
                )
            kinds = [kind for kind in saved.kinds if state_key(kind, shards[0].key) in entries]
            stepped.restart(kinds, saved.steps[shards[0].key])
            for kind, tensor in stepped.state().items():
                is_master = kind == optimizers.MASTER
                keys = (self._master_key(contents, s.key) if is_master else state_key(kind, s.key) for s in shards)
                contents.add_span(tensor, stepped.span, (replace(s, key=k) for s, k in zip(shards, keys, strict=True)))
        for scaler in optimizers.loss_scalers(optimizer) if saved.loss_scale else ():
            scaler.load_state_dict(saved.loss_scale)

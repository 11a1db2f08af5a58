"""What `Bridge.save_checkpoint` does with an iteration, and `Bridge.load_checkpoint`."""

import operator
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.bridge import loading, saving
from mcore_bridge.bridge.subject import Subject
from mcore_bridge.checkpoints.base_sample import BaseSample
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import parse_json, read_json
from mcore_bridge.formats.huggingface.assets import FAST_TOKENIZER
from mcore_bridge.formats.paths import PathName, absolute, require_local
from mcore_bridge.formats.torch_dist.folders import METADATA, iteration_name
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.mapping.store import main_dtype
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.modeling.ranks import world
from mcore_bridge.storage.reading import reading_files
from mcore_bridge.transfer import run_folder
from mcore_bridge.transfer.delivery import Delivery

with without_notices():
    from mcore_bridge.resuming.loading import SavedIteration
    from mcore_bridge.resuming.saving import Iteration, save


def save_iteration(
    subject: Subject, models: Any, run: PathName, number: int, optimizer: Any, scheduler: Any, exist_ok: bool
) -> None:
    require_local(run, "A run's iterations", "Keep the run on a disk. save_weights takes a URL.")
    live, ranks, run = LiveModel(subject.model, models), world(), absolute(run, to_be_made=True)
    number = _agreed(number, run)
    base, config = saving.base_of(subject, live), subject.description.config
    named = base.name if live.lora else None
    iteration = Iteration(number=number, config=config, base=named, optimizer=optimizer, scheduler=scheduler, files=[])
    if not live.lora:
        iteration = replace(iteration, files=saving.companions(subject, live, run, main_dtype(live.layout.tensors)))
    elif laid_out := saving.lay_out_adapter(subject, live, base, None):
        iteration = replace(iteration, store=laid_out[0], files=laid_out[1].all_files)
    folder = ranks.first(lambda: run_folder.make_room(run, number, exist_ok))
    save(live, iteration, Delivery(folder, subject.provenance, None, False, ranks))
    ranks.first(lambda: run_folder.publish(run, number))
    saving.warn_of_not_finite(live, run / iteration_name(number))
    if not live.lora and base.name is None:  # for an adapter that may be added next
        subject.bases[live.chunks[0]] = base._replace(name=str(run / iteration_name(number)))


def _agreed(number: Any, run: Path) -> int:
    numbers = world().gather((operator.index(number) if hasattr(number, "__index__") else number, run))
    if type(numbers[0][0]) is not int or numbers[0][0] < 0:
        raise BridgeError(f"iteration is {numbers[0][0]!r}, but it must be a whole number of at least 0.")
    if any(other != numbers[0] for other in numbers):
        raise BridgeError("The ranks were given different iterations or folders. Give all the same.")
    return numbers[0][0]


def load_iteration(
    subject: Subject, models: Any, run: PathName, number: int | None, optimizer: Any, scheduler: Any, missing_ok: bool
) -> int:
    live, ranks, run = LiveModel(subject.model, models), world(), absolute(run, to_be_made=True)
    folder = ranks.first(lambda: _chosen(run, number, missing_ok))
    if folder is None:
        return 0
    saved = ranks.on_all(lambda: SavedIteration(folder))
    trained = Description(saved.record.config, str(folder)).model.arch
    doubts = loading.conflicts(subject.model.arch, trained, folder)
    ranks.on_all(lambda: saved.require_fit(live, optimizer, scheduler))
    ranks.first(lambda: _require_same_tokens(subject, folder))
    if live.lora:
        doubts += _load_base(subject, live, saved)
    with reading_files([folder / METADATA]):
        doubts += saved.load(live, optimizer, scheduler, ranks)
    if not live.lora:
        loading.note_base(subject, live, str(folder))
    if later := ranks.first(lambda: run_folder.later_than(folder)):
        doubts.append(f"{folder.parent} also has {some_of(later)}. Saving over such an iteration needs exist_ok=True.")
    for message in doubts if ranks.rank == 0 else ():
        warnings.warn(message, stacklevel=3)
    return saved.record.iteration


def _chosen(run: Path, number: int | None, missing_ok: bool) -> Path | None:
    if number is not None:
        run_folder.settle(run)
        if not (folder := run / iteration_name(number)).is_dir():
            raise BridgeError(f"{run} has no {folder.name}. Leave iteration out for its newest.")
        return folder
    if (newest := run_folder.newest(run)) is None and not missing_ok:
        raise BridgeError(f"{run} holds no iteration. If the run may be new, pass missing_ok=True, which returns 0.")
    return newest


def _require_same_tokens(subject: Subject, folder: Path) -> None:
    """Tokens that were added in another order would get each other's rows."""
    if FAST_TOKENIZER not in subject.description.edited or not (folder / FAST_TOKENIZER).exists():
        return
    tables = parse_json(subject.description.edited[FAST_TOKENIZER], FAST_TOKENIZER), read_json(folder / FAST_TOKENIZER)
    ours, theirs = ({token["content"]: token["id"] for token in table.get("added_tokens", ())} for table in tables)
    if moved := [token for token, id_ in theirs.items() if ours.get(token) != id_]:
        raise BridgeError(
            f"The tokenizer in {folder} has other ids for {some_of(moved)}. Add the tokens in the run's order, or "
            "load the tokenizer from there."
        )


def _load_base(subject: Subject, live: LiveModel, saved: SavedIteration) -> list[str]:
    """An adapter's iteration lacks the frozen weights. They are loaded from where they came, unless that was done."""
    base, doubts = saved.record.base, []
    sample = world().on_all(lambda: BaseSample.recorded_in(saved.folder))
    if live.chunks[0] not in subject.bases:
        if base is None:
            raise BridgeError(f"{saved.folder} holds an adapter, and names no base. Load that with load_weights first.")
        try:
            doubts = loading.load_checkpoint_weights(subject, live, base, (), {})
        except BridgeError as error:
            raise BridgeError(
                f"{saved.folder} holds an adapter, whose base cannot be loaded: {error} If it has moved, load it with "
                "load_weights first."
            ) from error
    if sample and (names := sample.differing(saving.base_of(subject, live).sample)):
        raise BridgeError(
            f"The frozen weights are not those that {saved.folder} was trained on: they differ in {some_of(names, 2)}. "
            f"Load those with load_weights first{f'; they were then in {base}' if base else ''}. To put the adapter "
            "on another base, load it with load_weights and peft_format=True."
        )
    return doubts

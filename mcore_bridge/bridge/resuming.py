"""What `Bridge.save_checkpoint` does with an iteration, and `Bridge.load_checkpoint`."""

import operator
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.bridge import loading, saving
from mcore_bridge.bridge.subject import Subject
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.paths import PathName, absolute
from mcore_bridge.formats.torch_dist.folders import iteration_name
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.mapping.store import main_dtype
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.modeling.ranks import world
from mcore_bridge.transfer import run_folder
from mcore_bridge.transfer.delivery import Delivery

with without_notices():
    from mcore_bridge.resuming.loading import SavedIteration
    from mcore_bridge.resuming.saving import Iteration, save


def save_iteration(
    subject: Subject, models: Any, run: PathName, number: int, optimizer: Any, scheduler: Any, exist_ok: bool
) -> None:
    live, ranks, run = LiveModel(subject.model, models), world(), absolute(run, to_be_made=True)
    number = _agreed(number, run)
    base = subject.bases.get(live.chunks[0]) if live.lora else None
    iteration = Iteration(
        number=number, config=subject.description.config, base=base, optimizer=optimizer, scheduler=scheduler, files=[]
    )
    if not live.lora:
        iteration = replace(iteration, files=saving.companions(subject, live, run, main_dtype(live.layout.tensors)))
    elif laid_out := saving.lay_out_adapter(subject, live, None):
        iteration = replace(iteration, store=laid_out[0], files=laid_out[1].all_files)
    folder = ranks.first(lambda: run_folder.make_room(run, number, exist_ok))
    save(live, iteration, Delivery(folder, subject.provenance, None, False, ranks))
    ranks.first(lambda: run_folder.publish(run, number))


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
    if live.lora:
        doubts += _load_base(subject, live, saved)
    doubts += saved.load(live, optimizer, scheduler, ranks)
    if not live.lora:
        subject.bases[live.chunks[0]] = str(folder)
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


def _load_base(subject: Subject, live: LiveModel, saved: SavedIteration) -> list[str]:
    """An adapter's iteration lacks the frozen weights. They are loaded from where they came, unless that was done."""
    base, chunk = saved.record.base, live.chunks[0]
    if chunk in subject.bases:
        differs = base and subject.bases[chunk] not in (None, base)
        return [f"{saved.folder} was trained on {base}, and this model has {subject.bases[chunk]}."] if differs else []
    if base is None:
        raise BridgeError(f"{saved.folder} holds an adapter, and names no base. Load that with load_weights first.")
    try:
        return loading.load_checkpoint_weights(subject, live, base, (), {})
    except BridgeError as error:
        raise BridgeError(
            f"{saved.folder} holds an adapter, whose base cannot be loaded: {error} If it has moved, load it with "
            "load_weights first."
        ) from error

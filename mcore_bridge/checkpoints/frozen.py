"""Takes the tensors that a trainer froze and left out from the base model, and never one that was trained."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions, PeftTensors
from mcore_bridge.checkpoints.conform import conform
from mcore_bridge.checkpoints.huggingface import open_huggingface, open_stored
from mcore_bridge.checkpoints.peft_state import PEFT_PREFIX, is_factor
from mcore_bridge.checkpoints.tensor_names import HEADS, Place
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import state_dict
from mcore_bridge.formats.huggingface.hub import locate
from mcore_bridge.formats.huggingface.reader import holds_weights
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, TensorInfo

_PASS_THE_BASE = "If they were frozen and left out, pass --model with the weights that training started from."
_NEVER_REPLACED = "The base's tensors never take the place of trained ones."
_FROM_THE_LAYER = re.compile(r"(?:^|\.)(\d+\..*)")

Tensors = Mapping[str, TensorInfo]


def open_base(problem: str, options: OpenOptions) -> Checkpoint:
    name = next((name for name in (options.model, options.fallback) if isinstance(name, str)), None)
    if name is None:
        raise BridgeError(f"{problem}. {_PASS_THE_BASE}")
    path, own = locate(name, weights=True), OpenOptions(dequantise_to=options.dequantise_to)
    if holds_weights(path):
        base = open_huggingface(path, own)
    elif state_dict.holds_bin_files(path):
        saved = state_dict.read_folder(path)
        stored = store_of(saved.entries, path)
        base = open_stored(Checkpoint("", path, stored, saved.files, Description.of_folder(path), Account()), own)
    else:
        raise BridgeError(f"{problem}, and {path} has no weights. {_PASS_THE_BASE}")
    if base.description.fault:
        raise BridgeError(f"{problem}. {base.description.fault}")
    return conform(base)


def with_frozen_weights(checkpoint: Checkpoint, place: Place, skipped: Tensors, options: OpenOptions) -> Checkpoint:
    """The weights, with those that training froze and did not save taken from the base.

    `skipped` are the tensors that --skip removed, under the names that it matched.
    """
    origin, weights, account = checkpoint.path, checkpoint.weights, checkpoint.account
    wanted = dict.fromkeys(link.far.name for rule in checkpoint.model.rules for link in rule.links)
    # A backbone that was trained alone never had a head, frozen or not.
    missing = [name for name in wanted if name not in weights.tensors and not (place.bare and name.startswith(HEADS))]
    if not missing:
        return checkpoint
    own = {*place.names(skipped).values(), *map(place.landmarks.unwrapped, skipped)}
    if removed := sorted(set(missing) & set(map(place.landmarks.published, own))):
        raise BridgeError(
            f"--skip removes {some_of(removed)} from {origin}, and the model needs them. {_NEVER_REPLACED} "
            "Narrow the pattern."
        )
    start = open_base(f"{origin} lacks {some_of(missing)}", options)
    base = start.weights
    # A new head is in no base model, and the adapter replaces it whole anyway.
    if isinstance(adapter := checkpoint.adapter, PeftTensors):
        tuned = {name.removeprefix(PEFT_PREFIX): name for name in adapter.tensors.tensors}
        base = JoinedStore(RenamedStore(adapter.tensors, tuned), base)
    if absent := [name for name in missing if name not in base.tensors]:
        raise BridgeError(f"Neither {origin} nor {start.path} has {some_of(absent)}. {_PASS_THE_BASE}")
    frozen = RenamedStore(base, {name: name for name in missing})
    strays = {name: info for name, info in checkpoint.all_tensors.tensors.items() if name not in wanted}
    _refuse_namesakes(strays, frozen.tensors, origin)
    doubtful = _alike({**strays, **skipped}, frozen.tensors, checkpoint)
    doubtful += (name for name in place.names(skipped) if not is_factor(name))
    if doubtful:
        account.warnings.append(
            f"{origin} holds {some_of(dict.fromkeys(doubtful))}, which the output's model does not use, while "
            f"{some_of(missing)} come from {start.path}. If those are trained tensors under other names, the "
            "output has lost that training: give them the model's names."
        )
    account.notes.append(f"Took what the checkpoint left out from {start.files[0].parent}: {some_of(missing)}.")
    return replace(checkpoint, weights=JoinedStore(frozen, weights), files=[*checkpoint.files, *start.files])


def _ending(name: str) -> str:
    """What stays of a name wherever its model is put: all from the layer's number on, or the module and the kind."""
    return match[1] if (match := _FROM_THE_LAYER.search(name)) else ".".join(name.split(".")[-2:])


def _refuse_namesakes(strays: Tensors, frozen: Tensors, origin: Path) -> None:
    """A module whose tensors all have the names and shapes of missing ones is that part of the model."""
    missing = {(_ending(name), info.shape): name for name, info in frozen.items()}
    modules: dict[str, list[str]] = defaultdict(list)
    for name in strays:
        modules[name.removesuffix(_ending(name))].append(name)
    for names in modules.values():
        twins = {name: missing.get((_ending(name), strays[name].shape)) for name in names}
        if all(twins.values()) and any(len(strays[name].shape) > 1 for name in names):
            raise BridgeError(
                f"{origin} lacks {twins[names[0]]}, but holds {some_of(names)}, so "
                f"that part was saved under other names and not frozen. {_NEVER_REPLACED} Give them the model's "
                "names, or pass the --model that has these."
            )


def _alike(strays: Tensors, frozen: Tensors, checkpoint: Checkpoint) -> list[str]:
    """Those that could be the frozen matrices: by name, by the vocabulary's size, or by a shape in each layer."""
    arch, shapes = checkpoint.model.arch, Counter(info.shape for info in frozen.values() if len(info.shape) > 1)
    endings = {(_ending(name), info.shape) for name, info in frozen.items()}
    held = Counter(info.shape for info in strays.values())
    return [
        name
        for name, info in strays.items()
        if info.shape in shapes
        if (_ending(name), info.shape) in endings
        or arch.vocab_size in info.shape
        or held[info.shape] >= min(shapes[info.shape], arch.layers)
    ]

"""Opens a save of Megatron-FSDP, by showing it as the sharded state dict that the model would save."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import TRAINING_STATE, Account, Checkpoint, OpenOptions
from mcore_bridge.checkpoints.live_names import LiveNames
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.fsdp.distributed import open_distributed
from mcore_bridge.formats.fsdp.of_megatron import are_megatrons, open_megatron_fsdp
from mcore_bridge.formats.torch_dist.folders import BACKENDS, COMMON, METADATA, iteration_folder
from mcore_bridge.mapping.boxes import span_at, whole
from mcore_bridge.mapping.correspondence import MappedStore, Route
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.store import Store

FORMAT = "fsdp_dtensor"
_HALVES = ("_w", "_v")  # a gated layer's gate, and its other rows
_AS_TORCH_DIST = "Load it in the trainer that wrote it, and save it with --ckpt-format torch_dist."


def recognises(path: Path) -> bool:
    with suppress(BridgeError):  # Megatron's usual reader reports a bad tracker or a damaged index.
        folder = iteration_folder(path)
        if (folder / METADATA).exists() and not (folder / BACKENDS).exists() and not (folder / COMMON).exists():
            return are_megatrons(open_distributed(folder).weights.tensors)
    return False


def open_checkpoint(path: Path, options: OpenOptions) -> Checkpoint:
    saved = open_megatron_fsdp(folder := iteration_folder(path))
    if saved.args.get("pipeline_model_parallel_size", 1) != 1:
        raise BridgeError(
            f"{folder} was saved by several pipeline stages, whose layers have the same names in {FORMAT}, so that it "
            "holds only some of them. Use a save with --ckpt-format torch_dist."
        )
    model = megatron.describe(folder, saved.weights, saved.args, options, Account()).model
    joined = as_sharded(saved.weights, LiveNames(model, saved.weights.tensors), saved.args, folder)
    account = Account({TRAINING_STATE: saved.training_state} if saved.training_state else {})
    return megatron.view_as_huggingface(FORMAT, folder, joined, saved.args, saved.files, options, account)


def survey(path: Path, _options: OpenOptions) -> Survey:
    saved = open_megatron_fsdp(folder := iteration_folder(path))
    sizes = {name: saved.args.get(name) for name in ("tensor_model_parallel_size", "expert_model_parallel_size")}
    return Survey(folder, saved.weights.tensors, saved.files, sizes)


def as_sharded(live: Store, names: LiveNames, args: Mapping[str, Any], folder: Path) -> Store:
    """Experts are stacked, halves joined, and what the sharded state dict has in parts is cut."""
    halves: dict[str, dict[int | None, list[Window]]] = defaultdict(lambda: defaultdict(list))
    for name, info in sorted(live.tensors.items(), key=lambda item: item[0].endswith(_HALVES[1])):
        key, expert = names.key_of(name[:-2] if name.endswith(_HALVES) and ".linear_fc1." in name else name)
        halves[key][expert].append(Window.of(name, info.shape))
    routes: list[Route] = []
    for key, experts in halves.items():
        (first, *others), *_ = experts.values()
        rule, parts = names.rules.get(key), names.parts_of(key)
        if parts or (rule and rule.gated and not others and not first.name.endswith(_HALVES)):
            _require_one_rank(first.name, args, None not in experts, folder)
        if parts and first.shape[:1] == (sum(parts.values()),):  # The plan refuses one of another size.
            for (part, rows), start in zip(parts.items(), accumulate(parts.values(), initial=0), strict=False):
                routes.append((Window.of(part, (rows, *first.shape[1:])), first.rows(start, rows)))
        else:
            routes += _stacked(key, experts, folder)
    return MappedStore(live, routes, str(folder))


def _require_one_rank(name: str, args: Mapping[str, Any], is_expert: bool, folder: Path) -> None:
    ranks = (is_expert and args.get("expert_tensor_parallel_size")) or args.get("tensor_model_parallel_size")
    if ranks != 1:
        raise BridgeError(
            f"{folder} has {name} in one piece, whose order of rows is known only where the saved args show no "
            f"tensor parallelism. {_AS_TORCH_DIST}"
        )


def _stacked(key: str, experts: Mapping[int | None, list[Window]], folder: Path) -> Iterator[Route]:
    (first, *others), *_ = experts.values()
    if None in experts and not others:
        yield Window.of(key, first.shape), first
        return
    count = () if None in experts else (len(experts),)
    shape = (*count, first.shape[0] * (1 + len(others)), *first.shape[1:])
    for expert in range(*count) if count else (None,):
        if [half.shape for half in experts.get(expert, ())] != [first.shape] * (1 + len(others)):
            raise BridgeError(f"{folder} lacks a part of {key}, or has parts of unlike sizes. Use another save.")
        for half, window in enumerate(experts[expert]):
            rows = span_at(half * first.shape[0], first.shape[0])
            box = (*(() if expert is None else (span_at(expert, 1),)), rows, *whole(first.shape[1:]))
            yield Window(key, shape, box, tuple(range(len(count), len(shape)))), window

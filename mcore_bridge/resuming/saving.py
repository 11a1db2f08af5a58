"""Writes an iteration. Each rank writes what it holds into files of its own, so nothing is gathered."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mcore_bridge.checkpoints.megatron import common_state
from mcore_bridge.checkpoints.optimizer_state import BRIDGES_RECORD, state_key
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist import writer
from mcore_bridge.live.live_model import LiveModel
from mcore_bridge.live.loading import PartStore
from mcore_bridge.live.shards import find_shards
from mcore_bridge.mapping.boxes import describe, find_tiling_fault
from mcore_bridge.mapping.layout import extra_state_keys
from mcore_bridge.mapping.store import JoinedStore, Store, TensorInfo, main_dtype
from mcore_bridge.resuming import optimizers, random_state, record
from mcore_bridge.resuming.contents import Contents, current_sizes
from mcore_bridge.resuming.places import without_padding
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.progress import Progress

_FILE_BYTES = 5_000_000_000


@dataclass(frozen=True, kw_only=True)
class Iteration:
    number: int
    config: dict[str, Any]
    base: str | None
    optimizer: Any
    scheduler: Any
    # The other files of its folder, and the tensors in them. They count on rank 0 alone.
    files: Sequence[OutputFile]
    store: Store = field(default_factory=JoinedStore)


class _Trained(NamedTuple):
    algorithms: set[str]
    kinds: set[str]
    steps: set[tuple[str, int]]


def save(live: LiveModel, iteration: Iteration, delivery: Delivery) -> None:
    ranks, contents = delivery.ranks, Contents(live)
    trained = ranks.each(lambda: _collect(live, contents, iteration.optimizer))
    ranks.first(lambda: contents.add_whole(BRIDGES_RECORD, _record(live, iteration, trained)))
    contents.add_whole(record.random_key(ranks.rank), record.as_bytes(random_state.capture(), "The random state"))
    store = PartStore(parts := without_padding(contents.parts), contents.tensors)
    objects = extra_state_keys(contents.places.placement) if ranks.rank == 0 and not live.lora else []
    boxes = [(part.key, part.box) for part in parts]
    files, chunks = writer.chunk_files(store.tensors, boxes, objects, f"__{ranks.rank}_{{}}.distcp", _FILE_BYTES)
    shares = ranks.gather((store.tensors, chunks))
    index, markers = ranks.on_all(lambda: _index(live, contents, iteration, shares) if ranks.rank == 0 else ([], []))
    own = [*files, *([*iteration.files, *index, *markers] if ranks.rank == 0 else [])]
    listed = [file for share in ranks.gather([OutputFile(f.name, f.size) for f in own]) for file in share]
    last = ranks.first(lambda: [marker.name for marker in markers])
    output = Output([f for f in listed if f.name not in last], [f for f in listed if f.name in last])

    def write() -> Any:
        file_writer = delivery.sink.writer(own, Progress(), ranks.rank)
        file_writer.write(JoinedStore(store, iteration.store), None)
        return file_writer.finish(None)

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The threads do not share the caller's stream.
    with delivery.begun(output):
        delivery.commit(output, {name: checksum for share in ranks.each(write) for name, checksum in share.items()})


def _collect(live: LiveModel, contents: Contents, optimizer: Any) -> _Trained:
    """Add the parts that this rank is to write. Of several copies, that is the one which Megatron would save."""
    first = contents.by_parameter(find_shards(live.chunks, lambda replica: not any(replica)))
    contents.parts += (replace(s, key=contents.weight_key(s.key)) for shards in first.values() for s in shards)
    if optimizer is None:
        return _Trained(set(), set(), set())
    # The last number is that of the data-parallel replica, and each of those has a span of its own.
    spanning = contents.by_parameter(find_shards(live.chunks, lambda replica: not any(replica[:-1])))
    trained = _Trained(optimizers.algorithms(optimizer), set(), set())
    for stepped in optimizers.find_stepped(optimizer, live.tensors):
        shards = (spanning if stepped.is_split else first).get(stepped.parameter, [])
        trained.steps.update((shard.key, stepped.step) for shard in shards)
        for kind, tensor in stepped.state().items():
            trained.kinds.add(kind)
            contents.add_span(tensor, stepped.span, (replace(s, key=state_key(kind, s.key)) for s in shards))
    return trained


def _record(live: LiveModel, iteration: Iteration, trained: Sequence[_Trained]) -> torch.Tensor:
    steps: dict[str, int] = {}
    for key, step in sorted({pair for own in trained for pair in own.steps}):
        if steps.setdefault(key, step) != step:
            raise BridgeError(
                f"Parts of {key} have taken {steps[key]} and {step} steps, and an iteration has one count for it. "
                "Give every parameter a gradient in every step, as Megatron's optimizers do."
            )
    optimizer, scheduler = iteration.optimizer, iteration.scheduler
    scalers = [] if optimizer is None else optimizers.loss_scalers(optimizer)
    saved = record.Record(
        iteration=iteration.number,
        sizes=current_sizes(),
        config=iteration.config,
        adapter=live.lora.meaning if live.lora else None,
        base=iteration.base,
        algorithms=None if optimizer is None else sorted({name for own in trained for name in own.algorithms}),
        steps=steps,
        kinds=sorted({kind for own in trained for kind in own.kinds} - {optimizers.MASTER}),
        loss_scale=scalers[0].state_dict() if scalers else None,
        scheduler=None if scheduler is None else scheduler.state_dict(),
    )
    return record.as_bytes(vars(saved), "The scheduler's state")


def _index(
    live: LiveModel,
    contents: Contents,
    iteration: Iteration,
    shares: Iterable[tuple[Mapping[str, TensorInfo], Sequence[writer.Stored]]],
) -> tuple[list[OutputFile], list[OutputFile]]:
    """The files that describe all ranks' chunks, once those are seen to hold every value once."""
    tensors: dict[str, TensorInfo] = {}
    chunks: dict[Any, writer.Stored] = {}
    for own_tensors, own_chunks in shares:
        tensors.update(own_tensors)
        chunks.update({(chunk.name, chunk.box): chunk for chunk in own_chunks})  # Optimizers may have replicas too.
    boxes = defaultdict(list)
    for name, box in chunks:
        boxes[name].append(box)
    for name, info in tensors.items():
        if fault := find_tiling_fault(boxes[name], info.shape):
            raise BridgeError(
                f"{fault[1]} ranks hold {name}{describe(fault[0])}, so it cannot be saved. An optimizer must train a "
                "kind of parameter in all layers and on all ranks, or in none."
            )
    layout = contents.places.placement.layout
    common = common_state(live.model.arch, main_dtype(live.layout.tensors).name, layout)
    common["args"] |= {name: size for name, size in current_sizes().items() if name in common["args"]}
    common[record.VERSION_KEY] = record.FORMAT_VERSION
    return writer.index_files(tensors, chunks.values(), common, iteration.number)

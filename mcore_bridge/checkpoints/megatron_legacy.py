"""Opens a legacy Megatron checkpoint, by showing its ranks as the sharded state dict that they would save."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, OpenOptions
from mcore_bridge.checkpoints.live_names import Key, LiveNames
from mcore_bridge.checkpoints.survey import Survey
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.chunks import Chunk, ChunkStore, Location, row_major
from mcore_bridge.formats.megatron_legacy import Legacy, Shard, open_legacy
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.mapping.boxes import Box, whole
from mcore_bridge.mapping.rules import EXPERTS, Rule
from mcore_bridge.mapping.store import Store, TensorInfo

FORMAT = "megatron_legacy"

Piece = tuple[TensorInfo, Location]

_GROUPED = re.compile(r"(?P<layer>.*\.)mlp\.experts\.weight(?P<number>[12])")
_DOWN_PROJECTION = re.compile(r"(?P<attention>.*\.)linear_(q|kv)_down_proj\.weight")


def open_megatron_legacy(path: Path, options: OpenOptions) -> Checkpoint:
    saved = open_legacy(path)
    # Only the model's rules know how a tensor was cut, and one part of each is enough to find the model.
    parts = store_of({name: piece for shard in saved.shards for name, piece in shard.entries.items()}, saved.folder)
    description = megatron.describe(saved.folder, parts, saved.args, options, Account())
    if not any(map(_GROUPED.fullmatch, parts.tensors)):  # Such a matrix holds any number of experts.
        pieces = (info for shard in saved.shards for info, _ in shard.entries.values())
        description = description.held_against(pieces, saved.folder)
    joined, files = _join(saved, LiveNames(description.model, parts.tensors)), [shard.path for shard in saved.shards]
    return megatron.view_as_huggingface(FORMAT, saved.folder, joined, saved.args, files, options, Account())


def survey(path: Path, options: OpenOptions) -> Survey:
    saved = open_legacy(path)
    layout = {
        "iteration": saved.iteration,
        "tensor_model_parallel_size": saved.sizes.tensor,
        "pipeline_model_parallel_size": saved.sizes.pipeline,
        "virtual_pipeline_model_parallel_size": saved.virtual_stages if saved.virtual_stages > 1 else None,
        "expert_model_parallel_size": saved.sizes.expert,
    }
    parts = {f"{shard.path}:{name}": info for shard in saved.shards for name, (info, _) in shard.entries.items()}
    return Survey(saved.folder, parts, [shard.path for shard in saved.shards], layout)


def _join(saved: Legacy, names: LiveNames) -> Store:
    tensors: dict[str, TensorInfo] = {}
    chunks: dict[str, list[Chunk]] = defaultdict(list)
    sizes = saved.sizes
    for shards in saved.stages:
        held = [_in_parts(_pieces(shard, names, sizes.expert_tensor), names, sizes.tensor) for shard in shards]
        for name, indices in _local_experts(held).items():
            rule = names.rules.get(name)
            if not indices:
                parts = [_part(shards[rank], held[rank], name, None) for rank in range(sizes.tensor)]
                whole_copies = rule is not None and _is_duplicated(name, parts, rule, shards[0])
                tensors[name], joined = _concatenate(name, parts[:1] if whole_copies else parts, rule)
                chunks[name] += joined
                continue
            count = 1 + max(indices)
            for expert in range(sizes.expert * count):
                first = expert // count * sizes.expert_tensor
                ranks = range(first, first + sizes.expert_tensor)
                parts = [_part(shards[rank], held[rank], name, expert % count) for rank in ranks]
                _require_alike(name, [_part(shards[0], held[0], name, 0), *parts])
                info, joined = _concatenate(name, parts, rule)
                tensors[name] = TensorInfo((sizes.expert * count, *info.shape), info.dtype)
                chunks[name] += (
                    ((range(expert, expert + 1), *box), location._replace(strides=(0, *location.strides)))
                    for box, location in joined
                )
    return ChunkStore(tensors, chunks, saved.folder)


def _pieces(shard: Shard, names: LiveNames, expert_tensor: int) -> Iterator[tuple[Key, Piece]]:
    for name, piece in shard.entries.items():
        if (match := _GROUPED.fullmatch(name)) and (
            rule := names.rules.get(stacked := f"{match['layer']}{EXPERTS}linear_fc{match['number']}.weight")
        ):
            for index, expert in enumerate(_ungroup(name, piece, rule, expert_tensor)):
                yield (stacked, index), expert
        else:
            yield names.key_of(name), piece


def _in_parts(pieces: Iterable[tuple[Key, Piece]], names: LiveNames, ranks: int) -> dict[Key, Piece]:
    """The pieces, with each parameter that Megatron stores in parts cut into those. A rank has its rows of each."""
    found = dict(pieces)
    for name, index in list(found):
        (info, location), rows = found[name, index], {part: n // ranks for part, n in names.parts_of(name).items()}
        if rows and info.shape[:1] == (sum(rows.values()),):  # The plan refuses one of another size.
            del found[name, index]
            for (part, count), start in zip(rows.items(), accumulate(rows.values(), initial=0), strict=False):
                offset = location.offset + start * location.strides[0] * info.dtype.itemsize
                found[part, index] = TensorInfo((count, *info.shape[1:]), info.dtype), location._replace(offset=offset)
    return found


def _ungroup(name: str, piece: Piece, rule: Rule, parts: int) -> Iterator[Piece]:
    """Each expert's own matrices.

    `GroupedMLP` keeps its experts' matrices transposed, one after the other, whatever its own shape says.
    """
    info, location = piece
    rows, columns = (size // parts if axis == rule.tp_axis else size for axis, size in enumerate(rule.shape))
    expert = TensorInfo((rows, columns), info.dtype)
    if not expert.nbytes or info.nbytes % expert.nbytes or location.strides != row_major(info.shape):
        raise BridgeError(
            f"{location.path}: {name} is {info}, which is no whole number of experts of {expert}. "
            "Check that the config belongs to these weights."
        )
    for offset in range(0, info.nbytes, expert.nbytes):
        yield expert, location._replace(offset=location.offset + offset, strides=(1, rows))


def _local_experts(held: Sequence[Mapping[Key, Piece]]) -> dict[str, set[int]]:
    """Every name that a rank has, with its local expert numbers if it is an expert's."""
    names: dict[str, set[int]] = {}
    for name, index in (key for pieces in held for key in pieces):
        names.setdefault(name, set()).update([] if index is None else [index])
    return names


def _part(shard: Shard, pieces: Mapping[Key, Piece], name: str, index: int | None) -> Piece:
    if (name, index) not in pieces:
        raise BridgeError(
            f"{shard.path} lacks its part of {name}, which other ranks have. "
            "The files are of different saves; copy the folder again."
        )
    return pieces[name, index]


def _require_alike(name: str, parts: Sequence[Piece]) -> None:
    for info, location in parts:
        if info != parts[0][0]:
            raise BridgeError(
                f"{location.path} has {name} as {info}, but {parts[0][1].path} as {parts[0][0]}. "
                "The files are of different saves; copy the folder again."
            )


def _is_duplicated(name: str, parts: Sequence[Piece], rule: Rule, shard: Shard) -> bool:
    """Whether each rank has all of one of latent attention's down projections.

    The local spec splits them. Transformer Engine's, which shows in its fused norm, duplicates them in newer versions
    of Megatron, and the args name no version. So each part must also have the config's whole size, and start alike.
    """
    match = _DOWN_PROJECTION.fullmatch(name)
    if not match or f"{match['attention']}linear_kv_up_proj.layer_norm_weight" not in shard.entries:
        return False
    _require_alike(name, parts)
    if len(parts) == 1 or parts[0][0].shape != rule.shape:
        return False
    first_row = (range(1), range(rule.shape[1]))
    first, *others = (store_of({name: part}, part[1].path).read(name, first_row).tobytes() for part in parts)
    for row, (_, location) in zip(others, parts[1:], strict=True):
        if row != first:
            raise BridgeError(
                f"{location.path} and {parts[0][1].path} each have all of {name}, but with different values. Check "
                "that the files are of one save, and that the config belongs to them."
            )
    return True


def _concatenate(name: str, parts: Sequence[Piece], rule: Rule | None) -> tuple[TensorInfo, list[tuple[Box, Location]]]:
    """A tensor without a rule is left as its first part, for the plan to refuse or for --skip to drop."""
    _require_alike(name, parts)
    info, location = parts[0]
    if rule is None or rule.tp_axis is None or len(info.shape) != len(rule.shape):
        return info, [(whole(info.shape), location)]
    axis, halves = rule.tp_axis, 2 if rule.gated else 1
    length = info.shape[axis] // halves
    chunks = []
    for half in range(halves):
        for rank, (_, location) in enumerate(parts):
            start = (half * len(parts) + rank) * length
            box = (*whole(info.shape[:axis]), range(start, start + length), *whole(info.shape[axis + 1 :]))
            skipped = half * length * location.strides[axis] * info.dtype.itemsize
            chunks.append((box, location._replace(offset=location.offset + skipped)))
    shape = (*info.shape[:axis], info.shape[axis] * len(parts), *info.shape[axis + 1 :])
    return TensorInfo(shape, info.dtype), chunks

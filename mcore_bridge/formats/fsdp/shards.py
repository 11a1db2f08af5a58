"""One rank's part of a pickled `DTensor` or `ShardedTensor`, and where in the whole it belongs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.chunks import Location
from mcore_bridge.formats.files import checked_shape
from mcore_bridge.formats.pickles.archive_reader import StoredTensor, as_tensor, dtype_named
from mcore_bridge.formats.pickles.inert import Inert, attributes
from mcore_bridge.mapping.boxes import Box, box_at, shape_of, whole
from mcore_bridge.mapping.store import TensorInfo


class Parts(NamedTuple):
    info: TensorInfo  # of the whole
    chunks: list[tuple[Box, Location]]


def parts_of(value: Any, origin: str) -> Parts | None:
    """None if it is no tensor. A plain one is whole."""
    if plain := as_tensor(value, origin):
        return Parts(plain.info, [(whole(plain.info.shape), plain.location)])
    if not (isinstance(value, Inert) and value.named.startswith(("torch._utils.", "torch._tensor."))):
        return None
    kind = value.args[1].named if value.named == "torch._tensor._rebuild_from_type_v2" else ""
    if not kind.endswith((".DTensor", ".ShardedTensor")):
        raise BridgeError(f"{origin} is a quantised, sparse or meta tensor. Save plain or distributed tensors.")
    (_, dtype, shape, *_), state = value.args[2:]
    info = TensorInfo(checked_shape(shape), dtype_named(dtype))
    placed = [_of_dtensor(info, state, origin)] if kind.endswith(".DTensor") else _of_sharded_tensor(state, origin)
    for box, local in placed:
        if local is None or (local.info != TensorInfo(shape_of(box), info.dtype) and (all(box) or local.info.nbytes)):
            held = local.info if local else "no plain tensor"
            raise BridgeError(f"{origin} holds {held}, but its place in {info} has the shape {list(shape_of(box))}.")
    return Parts(info, [(box, local.location) for box, local in placed if local and all(box)])


def _slots(value: Inert) -> dict[str, Any]:
    return attributes(value.state[1] if isinstance(value.state, tuple) else value)


def _of_sharded_tensor(state: Any, origin: str) -> list[tuple[Box, StoredTensor | None]]:
    placed = []
    for shard in map(_slots, state[0]):
        place = _slots(shard["metadata"])
        box = box_at(checked_shape(place["shard_offsets"]), checked_shape(place["shard_sizes"]))
        placed.append((box, as_tensor(shard["tensor"], origin)))
    return placed


def _of_dtensor(info: TensorInfo, state: Any, origin: str) -> tuple[Box, StoredTensor | None]:
    slots = state[1] if isinstance(state, tuple) else state
    spec = attributes(slots["_spec"])
    mesh, box = attributes(spec["mesh"]), list(whole(info.shape))
    if mesh["_coordinate_on_dim"] is None:  # This rank is not in the mesh.
        return tuple(range(0) for _ in box), as_tensor(slots["_local_tensor"], origin)
    sizes, coordinate = _sizes_of(mesh, origin), checked_shape(mesh["_coordinate_on_dim"])
    for mesh_axis, axis in _cuts(spec["placements"], sizes, len(box), origin):
        share = -(-len(box[axis]) // sizes[mesh_axis])  # as torch.chunk cuts
        box[axis] = box[axis][coordinate[mesh_axis] * share :][:share]
    return tuple(box), as_tensor(slots["_local_tensor"], origin)


def _cuts(placements: Sequence[Inert], sizes: Sequence[int], axes: int, origin: str) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, with the tensor's axis, in the order of the cuts.

    A strided shard is FSDP's cut of what tensor parallelism, later in the mesh, has cut first.
    """
    plain: list[tuple[int, int]] = []
    strided: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(placements))):
        kind, fields = placement.named.rpartition(".")[2], attributes(placement)
        if kind == "Replicate":
            continue
        axis = fields["dim"] % axes if kind.endswith("Shard") else -1
        earlier_cuts = math.prod(sizes[other] for other, own in (*plain, *strided) if own == axis)
        if kind == "Shard" and not any(own == axis for _, own in strided):
            plain.insert(0, (mesh_axis, axis))
        elif kind == "_StridedShard" and fields["split_factor"] == earlier_cuts:
            strided.append((mesh_axis, axis))
        else:
            raise BridgeError(
                f"{origin} has the placement {kind} {fields or ''}, which is not read. Save the model with "
                "torch.distributed.checkpoint instead."
            )
    return [*plain, *strided]


def _sizes_of(mesh: dict[str, Any], origin: str) -> Sequence[int]:
    """Up to 2.9, torch pickles the ranks as a tensor of the mesh's shape. Later versions pickle a layout."""
    if ranks := as_tensor(mesh.get("mesh"), origin):
        return ranks.info.shape
    layout = attributes(mesh["_layout"])
    shapes = [attributes(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return checked_shape([math.prod(shape) if isinstance(shape, tuple) else shape for shape in shapes])

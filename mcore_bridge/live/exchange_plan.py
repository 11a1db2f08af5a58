"""Who sends which piece of a live model to whom, and in which round. It holds names and offsets only."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mcore_bridge.formats.chunks import row_major
from mcore_bridge.live.live_layout import LiveLayout
from mcore_bridge.live.shards import Name, Shard
from mcore_bridge.mapping.boxes import Box, BoxIndex, Shape, positions, shape_of, split, volume
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.links import Link

_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Piece:
    """The same values as a strided view of a parameter and as one of a Hugging Face tensor."""

    name: str
    shape: Shape
    packed_strides: Shape
    dtype: str
    nbytes: int  # in a bucket, where each piece starts aligned
    holders: Mapping[int, Shard]
    source_offset: int  # within the shard
    source_strides: Shape
    target_offset: int
    target_strides: Shape

    def source(self, rank: int) -> tuple[Name, int]:
        shard = self.holders[rank]
        return shard.parameter, shard.start + self.source_offset


def pieces_by_tensor(live: LiveLayout, max_bytes: int, carried: Mapping[str, DType]) -> dict[str, list[Piece]]:
    """The pieces that make up each Hugging Face tensor.

    `carried` has the Megatron tensors that travel in another dtype than their own.
    """
    indexes = {
        key: BoxIndex([(box, (box, ranks)) for box, ranks in boxes.items()]) for key, boxes in live.holders.items()
    }
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for link in live.correspondence.links:
        dtype = carried.get(link.near.name) or live.tensors[link.near.name].dtype
        limit = max(max_bytes // dtype.itemsize, 1)
        for shared, (box, holders) in indexes[link.near.name].overlaps(link.near.box):
            pieces[link.far.name] += (_piece(link, part, box, holders, dtype) for part in split(shared, limit))
    return pieces


def _piece(link: Link, part: Box, shard_box: Box, holders: Mapping[int, Shard], dtype: DType) -> Piece:
    within, shard_strides = positions(part, shard_box), row_major(shape_of(shard_box))
    far, far_strides = link.far_box(part), row_major(link.far.shape)
    shape, size = tuple(len(part[axis]) for axis in link.near.axes), volume(part) * dtype.itemsize
    return Piece(
        name=link.far.name,
        shape=shape,
        packed_strides=row_major(shape),
        dtype=dtype.name,
        nbytes=size + -size % _ALIGNMENT,
        holders=holders,
        source_offset=sum(index.start * stride for index, stride in zip(within, shard_strides, strict=True)),
        source_strides=tuple(within[axis].step * shard_strides[axis] for axis in link.near.axes),
        target_offset=sum(index.start * stride for index, stride in zip(far, far_strides, strict=True)),
        target_strides=tuple(far[axis].step * far_strides[axis] for axis in link.far.axes),
    )


@dataclass(frozen=True)
class Round:
    """One rank's part in one bucket."""

    sent: dict[int, list[Piece]]  # by receiver, or in a broadcast by sender
    received: dict[int, list[Piece]]  # by sender
    taken: list[Piece]  # in order, both those received and those that the rank holds itself


def broadcast_rounds(pieces: Sequence[Piece], bucket: int, world_size: int) -> Iterator[Round]:
    """Every rank gets every piece."""
    queue = deque(pieces)
    while queue:
        taken: list[Piece] = []
        moved: dict[int, list[Piece]] = defaultdict(list)
        filled = 0
        while queue and (not taken or filled + queue[0].nbytes <= bucket):
            taken.append(piece := queue.popleft())
            if len(piece.holders) < world_size:
                moved[next(iter(piece.holders))].append(piece)
                filled += piece.nbytes
        yield Round(moved, moved, taken)


def addressed_rounds(wanted: Sequence[Sequence[Piece]], bucket: int, rank: int) -> Iterator[Round]:
    """Each rank gets the pieces that it wants. In a round none sends or receives more than a bucket."""
    queues = [deque(pieces) for pieces in wanted]
    while any(queues):
        mine = Round(defaultdict(list), defaultdict(list), [])
        sent: Counter[int] = Counter()
        for receiver, queue in enumerate(queues):
            filled = 0
            while queue:
                piece = queue[0]
                if receiver not in piece.holders:
                    sender = min(piece.holders, key=sent.__getitem__)
                    if (busiest := max(filled, sent[sender])) and busiest + piece.nbytes > bucket:
                        break
                    filled += piece.nbytes
                    sent[sender] += piece.nbytes
                    if sender == rank:
                        mine.sent[receiver].append(piece)
                    elif receiver == rank:
                        mine.received[sender].append(piece)
                if receiver == rank:
                    mine.taken.append(piece)
                queue.popleft()
        yield mine

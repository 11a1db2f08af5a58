"""Who sends which piece of a live model to whom, and in which round. It holds names and offsets only."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mcore_bridge.formats.chunks import row_major
from mcore_bridge.live.holdings import Holders
from mcore_bridge.live.live_layout import Held, LiveLayout
from mcore_bridge.live.shards import Name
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
    holders: Holders
    parameter: Name | None  # on this rank, if it is one of them
    source_offset: int
    source_strides: Shape
    target_offset: int
    target_strides: Shape


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def pieces_by_tensor(live: LiveLayout, max_bytes: int, carried: Mapping[str, DType]) -> dict[str, list[Piece]]:
    """The pieces that make up each Hugging Face tensor.

    `carried` has the Megatron tensors that travel in another dtype than their own.
    """
    indexes = {
        key: BoxIndex([(box, (box, held)) for box, held in boxes.items()]) for key, boxes in live.holders.items()
    }
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for link in live.correspondence.links:
        dtype = carried.get(link.near.name) or live.tensors[link.near.name].dtype
        limit = max(max_bytes // dtype.itemsize, 1)
        for shared, (box, held) in indexes[link.near.name].overlaps(link.near.box):
            pieces[link.far.name] += (_piece(link, part, box, held, dtype) for part in split(shared, limit))
    return pieces


def _piece(link: Link, part: Box, shard_box: Box, held: Held, dtype: DType) -> Piece:
    within, shard_strides = positions(part, shard_box), row_major(shape_of(shard_box))
    far, far_strides = link.far_box(part), row_major(link.far.shape)
    shape, size = tuple(len(part[axis]) for axis in link.near.axes), volume(part) * dtype.itemsize
    offset = sum(index.start * stride for index, stride in zip(within, shard_strides, strict=True))
    return Piece(
        name=link.far.name,
        shape=shape,
        packed_strides=row_major(shape),
        dtype=dtype.name,
        nbytes=aligned(size),
        holders=held.holders,
        parameter=held.own.parameter if held.own else None,
        source_offset=offset + (held.own.start if held.own else 0),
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
    elsewhere: Sequence[str] = ()  # the tensors that other ranks get the last of


def broadcast_rounds(pieces: Iterable[Piece], bucket: int, world_size: int) -> Iterator[Round]:
    """Every rank gets every piece."""
    queue = deque(pieces)
    while queue:
        taken: list[Piece] = []
        moved: dict[int, list[Piece]] = defaultdict(list)
        filled = 0
        while queue and (not taken or filled + queue[0].nbytes <= bucket):
            taken.append(piece := queue.popleft())
            if len(piece.holders.ranks) < world_size:
                moved[piece.holders.ranks[0]].append(piece)
                filled += piece.nbytes
        yield Round(moved, moved, taken)


def addressed_rounds(wanted: Mapping[int, Sequence[Piece]], bucket: int, rank: int) -> Iterator[Round]:
    """Each rank gets the pieces that it wants. In a round none sends or receives more than a bucket."""
    queues = {receiver: deque(pieces) for receiver, pieces in wanted.items()}
    turns: Counter[Holders] = Counter()  # Replicas take turns to send.
    while queues := {receiver: queue for receiver, queue in queues.items() if queue}:
        elsewhere: list[str] = []
        mine = Round(defaultdict(list), defaultdict(list), [], elsewhere)
        sent: Counter[int] = Counter()
        for receiver, queue in queues.items():
            filled = 0
            while queue:
                piece, holders = queue[0], queue[0].holders
                if receiver not in holders.members:
                    sender = holders.ranks[turns[holders] % len(holders.ranks)]
                    if (busiest := max(filled, sent[sender])) and busiest + piece.nbytes > bucket:
                        break
                    turns[holders] += 1
                    filled += piece.nbytes
                    sent[sender] += piece.nbytes
                    if sender == rank:
                        mine.sent[receiver].append(piece)
                    elif receiver == rank:
                        mine.received[sender].append(piece)
                queue.popleft()
                if receiver == rank:
                    mine.taken.append(piece)
                elif not queue or queue[0].name != piece.name:
                    elsewhere.append(piece.name)
        yield mine

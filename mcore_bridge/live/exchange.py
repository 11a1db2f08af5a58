"""Gathers a live model's shards into whole Hugging Face tensors, a bucket at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from mcore_bridge.live.batches import in_order
from mcore_bridge.live.exchange_plan import Piece, Round, addressed_rounds, broadcast_rounds, pieces_by_tensor
from mcore_bridge.live.live_layout import LiveLayout
from mcore_bridge.live.shards import Name
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.modeling.ranks import device
from mcore_bridge.transfer.ranks import Ranks

Parameters = Callable[[Name], torch.Tensor]
Step = tuple[str, torch.Tensor | None]  # None for a tensor that another rank has got


class Exchange:
    """Moves pieces of tensors between ranks.

    `wanted` lists the tensors that each rank is to get, in order. None means all of `pieces`, on every rank.

    `offsets` has what is to be taken off a tensor's values.
    """

    def __init__(
        self,
        pieces: Mapping[str, Sequence[Piece]],
        wanted: Sequence[Sequence[str]] | None,
        bucket: int,
        ranks: Ranks,
        offsets: Mapping[str, float],
    ) -> None:
        self._ranks, self._broadcast, self._offsets = ranks, wanted is None, offsets
        self._last = {name: own[-1] for name, own in pieces.items()}
        if wanted is None:
            self._rounds = list(broadcast_rounds((p for own in pieces.values() for p in own), bucket, ranks.size))
        else:
            queues = {rank: [p for name in names for p in pieces[name]] for rank, names in enumerate(wanted) if names}
            self._rounds = list(addressed_rounds(queues, bucket, ranks.rank))

    @classmethod
    def of(
        cls,
        live: LiveLayout,
        wanted: Sequence[Sequence[str]] | None,
        bucket: int,
        ranks: Ranks,
        carried: Mapping[str, DType],
    ) -> "Exchange":
        """For a model's tensors.

        `carried` has the Megatron tensors whose parameters `run` will be handed in another dtype than their own.
        """
        pieces = pieces_by_tensor(live, max(bucket // 4, 1), carried)
        ordered = {name: pieces[name] for name in in_order(live.exported)}
        return cls(ordered, wanted, bucket, ranks, live.correspondence.offsets)

    def run(self, parameters: Parameters, target: torch.device, tensors: Mapping[str, TensorInfo]) -> Iterator[Step]:
        """Yield this rank's tensors, and the names of the others', each after the same round on every rank.

        Every rank must run it to its end. Each tensor is new, and shares no memory with anything.
        """
        tensor = None
        outgoing = self._buffer(0 if self._broadcast else max((_size(turn.sent) for turn in self._rounds), default=0))
        incoming = self._buffer(max((_size(turn.received) for turn in self._rounds), default=0))
        for turn in self._rounds:
            arrived = _slots(turn.received, incoming)
            if self._broadcast:
                self._broadcast_round(turn, incoming, arrived, parameters)
            elif self._ranks.size > 1:
                self._addressed_round(turn, outgoing, incoming, parameters)
            for piece in turn.taken:
                if tensor is None:
                    info = tensors[piece.name]
                    tensor = torch.empty(info.shape, dtype=getattr(torch, info.dtype.name), device=target)
                values = _view(arrived[id(piece)], piece) if id(piece) in arrived else held(piece, parameters)
                if piece.name in self._offsets:
                    values = values.float() - self._offsets[piece.name]
                tensor.as_strided(piece.shape, piece.target_strides, piece.target_offset).copy_(values)
                if piece is self._last[piece.name]:
                    yield piece.name, tensor
                    tensor = None
            yield from ((name, None) for name in turn.elsewhere)

    def _buffer(self, size: int) -> torch.Tensor:
        # `get_backend` would say "undefined" where torch chose NCCL itself.
        on_gpu = self._ranks.size > 1 and "nccl" in dist.get_backend_config()
        return torch.empty(size, dtype=torch.uint8, device=device() if on_gpu else "cpu")

    def _broadcast_round(
        self, turn: Round, buffer: torch.Tensor, slots: dict[int, tuple[torch.Tensor, int]], parameters: Parameters
    ) -> None:
        self._pack(turn.sent.get(self._ranks.rank, ()), slots, parameters)
        senders = sorted(turn.sent)
        sizes = [sum(piece.nbytes for piece in turn.sent[sender]) for sender in senders]
        parts = buffer[: sum(sizes)].split(sizes) if senders else ()
        requests: list[Any] = [dist.broadcast(p, s, async_op=True) for s, p in zip(senders, parts, strict=True)]
        for request in requests:
            request.wait()

    def _addressed_round(
        self, turn: Round, outgoing: torch.Tensor, incoming: torch.Tensor, parameters: Parameters
    ) -> None:
        sent, taken = (
            [sum(piece.nbytes for piece in side.get(peer, ())) for peer in range(self._ranks.size)]
            for side in (turn.sent, turn.received)
        )
        for receiver, part in enumerate(outgoing[: sum(sent)].split(sent)):  # Several may want the same piece.
            if pieces := turn.sent.get(receiver):
                self._pack(pieces, _slots({receiver: pieces}, part), parameters)
        dist.all_to_all_single(incoming[: sum(taken)], outgoing[: sum(sent)], taken, sent)

    def _pack(
        self, pieces: Sequence[Piece], slots: dict[int, tuple[torch.Tensor, int]], parameters: Parameters
    ) -> None:
        for piece in pieces:
            _view(slots[id(piece)], piece).copy_(held(piece, parameters))


def received(steps: Iterable[Step]) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, tensor) for name, tensor in steps if tensor is not None)


def _size(by_peer: dict[int, list[Piece]]) -> int:
    return sum(piece.nbytes for pieces in by_peer.values() for piece in pieces)


def _slots(by_peer: dict[int, list[Piece]], buffer: torch.Tensor) -> dict[int, tuple[torch.Tensor, int]]:
    """Each piece's place: the buffer as the piece's dtype, and an offset into that."""
    slots, typed, offset = {}, {}, 0
    for peer in sorted(by_peer):
        for piece in by_peer[peer]:
            if piece.dtype not in typed:
                typed[piece.dtype] = buffer.view(getattr(torch, piece.dtype))
            slots[id(piece)] = typed[piece.dtype], offset // typed[piece.dtype].itemsize
            offset += piece.nbytes
    return slots


def _view(slot: tuple[torch.Tensor, int], piece: Piece) -> torch.Tensor:
    return slot[0].as_strided(piece.shape, piece.packed_strides, slot[0].storage_offset() + slot[1])


def held(piece: Piece, parameters: Parameters) -> torch.Tensor:
    """The piece's values, on a rank that holds it."""
    assert piece.parameter is not None
    parameter = parameters(piece.parameter)
    return parameter.as_strided(piece.shape, piece.source_strides, parameter.storage_offset() + piece.source_offset)

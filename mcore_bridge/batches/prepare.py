"""Lays a batch's documents out in the way that a model can keep them apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.batches.documents import IGNORED, Documents, find_documents
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.modeling.ranks import device

with without_notices():
    from megatron.core.packed_seq_params import PackedSeqParams

    from mcore_bridge.modeling.arrangement import Arrangement
    from mcore_bridge.modeling.vision import IMAGE_INPUTS

_READ = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels", "seq_idx", "cu_seq_lens_q")
# These repeat what the others say, or are not for a model.
_OF_NO_USE = (
    *("cu_seq_lens_k", "max_length_q", "max_length_k", "mm_token_type_ids", "token_type_ids", "num_items_in_batch"),
    *("special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping", "length"),
)


@dataclass(frozen=True)
class Sharing:
    """What a batch's shape depends on, beside the architecture."""

    engine: bool  # whether the model has Transformer Engine's layer spec
    tensor: int
    context: int
    context_rank: int

    @property
    def pieces(self) -> int:
        """Context parallelism cuts a sequence so that each rank has an early and a late piece."""
        return 2 * self.context if self.context > 1 else 1


def prepare(arch: Architecture, sharing: Sharing, inputs: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in inputs.items() if value is not None}
    images = {name: given[name] for name in IMAGE_INPUTS if name in given}
    _require_usable(arch, given, images)
    documents = find_documents(given, arch.vocab_size)
    last = int(documents.positions.max())
    if arch.learned_positions and last >= arch.max_positions:
        raise BridgeError(f"This model has {arch.max_positions:,} positions, and a document needs more. Shorten it.")
    batch: dict[str, Any] = {"attention_mask": None}
    longest = (documents.lengths if sharing.engine else _tokens_per_row(documents)).max()
    counting = arch.counting_block(max(_rounded_up(int(longest), sharing.pieces * sharing.tensor), last + 1))
    if counting and documents.positions[documents.lengths.cumsum(0) - documents.lengths].any():
        raise BridgeError(f"This model has {counting.title}. Count each document's position_ids from 0.")
    if counting or _needs_own_rows(arch, sharing, images):
        grid = _own_part(_in_rows(documents.lengths, sharing), sharing)
    elif sharing.engine:
        grid, batch["packed_seq_params"] = _in_one_row(documents.lengths, sharing)
    else:
        grid = _own_part(_in_rows(_tokens_per_row(documents), sharing), sharing)
        batch["attention_mask"] = _mask(documents.lengths, grid) if len(documents.lengths) > len(grid) else None
    batch |= _tensors(documents, grid) | ({"padding_mask": (grid < 0).to(device())} if arch.moe else {})
    batch |= {"images": {name: torch.as_tensor(value) for name, value in images.items()}} if images else {}
    return batch | {"arrangement": _arrangement(documents, grid)}


def _require_usable(arch: Architecture, given: Mapping[str, Any], images: Mapping[str, Any]) -> None:
    if unknown := sorted(given.keys() - {*_READ, *_OF_NO_USE, *images}):
        videos = any("video" in name for name in unknown)
        raise BridgeError(
            f"prepare_batch has no use for {some_of(unknown)}. "
            + (
                "Videos are not supported."
                if videos
                else f"Leave it out. To keep a token from the loss, label it {IGNORED}."
            )
        )
    if images and not arch.tower:
        raise BridgeError(f"The batch has {some_of(images)}, but this model has no vision tower.")
    if arch.learned_positions and torch.as_tensor(given.get("token_type_ids", 0)).any():
        raise BridgeError("transformers would add an embedding for token_type_ids, and Megatron's model has none.")
    if arch.head and given.keys() & {"labels", "shift_labels"}:
        raise BridgeError(
            "This model has a classification or value head, whose loss is yours. Leave labels out, and it returns "
            "each token's scores."
        )


def _needs_own_rows(arch: Architecture, sharing: Sharing, images: Mapping[str, Any]) -> bool:
    """Whether documents in one row would meet, or could not run.

    A recurrent block carries its state along the row, and an image's positions are counted by row. Most of Transformer
    Engine's kernels take no sinks in packed sequences, and only there does multi-token prediction stop at an end.
    """
    return bool(arch.recurrent_block or images or (arch.scores.sinks if sharing.engine else arch.mtp_layers))


def _tokens_per_row(documents: Documents) -> torch.Tensor:
    return (documents.origins // documents.shape[1]).unique_consecutive(return_counts=True)[1]


def _rounded_up(count: Any, multiple: int) -> Any:
    return count + -count % multiple


def _in_rows(lengths: torch.Tensor, sharing: Sharing) -> torch.Tensor:
    """A grid of the tokens' numbers, with -1 for the padding on the right."""
    columns = torch.arange(_rounded_up(int(lengths.max()), sharing.pieces * sharing.tensor))
    return torch.where(columns < lengths[:, None], (lengths.cumsum(0) - lengths)[:, None] + columns, -1)


def _own_part(grid: torch.Tensor, sharing: Sharing) -> torch.Tensor:
    if sharing.context == 1:
        return grid
    pieces = grid.chunk(sharing.pieces, -1)
    return torch.cat([pieces[sharing.context_rank], pieces[-1 - sharing.context_rank]], -1)


def _in_one_row(lengths: torch.Tensor, sharing: Sharing) -> tuple[torch.Tensor, PackedSeqParams]:
    """Padding counts as the end of its document, where no token sees it. So the kernels need not know of it."""
    padded = _rounded_up(lengths, sharing.pieces)
    padded[-1] += -padded.sum() % (sharing.pieces * sharing.tensor)
    numbers = torch.arange(int(lengths.sum())).split(lengths.tolist())
    parts = [
        _own_part(torch.nn.functional.pad(own, (0, size - len(own)), value=-1), sharing)
        for own, size in zip(numbers, padded.tolist(), strict=True)
    ]
    ends, longest = torch.nn.functional.pad(padded.cumsum(0), (1, 0)).to(device(), torch.int32), int(padded.max())
    packing = PackedSeqParams("thd", ends, ends, max_seqlen_q=longest, max_seqlen_kv=longest)
    if sharing.context > 1:
        packing.cu_seqlens_q_padded = packing.cu_seqlens_kv_padded = ends
    return torch.cat(parts)[None], packing


def _spread(values: torch.Tensor, grid: torch.Tensor, padding: int) -> torch.Tensor:
    return values[grid].masked_fill(grid < 0, padding).to(device())


def _mask(lengths: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """Megatron's, which is True where a query must not see a key."""
    document = _spread(torch.arange(len(lengths)).repeat_interleave(lengths), grid, -1)
    return ~(document[:, :, None] == document[:, None, :]).tril_()[:, None]


def _tensors(documents: Documents, grid: torch.Tensor) -> dict[str, torch.Tensor]:
    tensors = {"input_ids": _spread(documents.ids, grid, 0), "position_ids": _spread(documents.positions, grid, 0)}
    if documents.targets is not None:
        targets = _spread(documents.targets, grid, IGNORED)
        tensors |= {"labels": targets.clamp(min=0), "loss_mask": (targets != IGNORED).float()}
    return tensors


def _arrangement(documents: Documents, grid: torch.Tensor) -> Arrangement:
    slots, held = torch.full(documents.shape, -1), grid.flatten()
    slots.view(-1)[documents.origins[held[held >= 0]]] = (held >= 0).nonzero()[:, 0]
    unmoved = slots.shape == grid.shape and torch.equal(slots.flatten(), torch.arange(len(held)))
    return Arrangement(None if unmoved else slots.to(device()))

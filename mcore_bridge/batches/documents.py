"""Finds the documents in what a tokenizer, a processor or a collator returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mcore_bridge.errors import BridgeError

IGNORED = -100
_NO_TENSOR = (TypeError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Documents:
    """A batch's tokens without its padding, one document after another. All is on the CPU."""

    shape: tuple[int, int]  # of input_ids
    origins: torch.Tensor  # each token's flat index in input_ids
    lengths: torch.Tensor  # of the documents
    ids: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor | None  # what each token is to predict, or IGNORED


def as_integers(value: Any, name: str) -> torch.Tensor:
    """With a batch axis, which a tokenizer leaves out for one text."""
    try:
        tensor = torch.as_tensor(value).detach().cpu()
    except _NO_TENSOR as error:
        raise BridgeError(
            f"{name} is no tensor, nor rows of numbers of one length. Tokenize with padding=True, or use a collator."
        ) from error
    if tensor.is_floating_point() and (tensor != tensor.round()).any():
        raise BridgeError(f"{name} holds fractions, where whole numbers are needed.")
    return torch.atleast_2d(tensor.long())


def require_tokens(ids: torch.Tensor, name: str, vocabulary: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        advice = "For added tokens, pass the tokenizer to Bridge.from_pretrained."
        raise BridgeError(
            f"{name} holds {int(outside[0])}, but the model has {vocabulary:,} tokens. "
            + (advice if outside[0] > 0 else f"Only a label may be negative, and only {IGNORED}.")
        )


def find_documents(given: Mapping[str, Any], vocabulary: int) -> Documents:
    ids = as_integers(given["input_ids"], "input_ids")
    if ids.ndim != 2:
        raise BridgeError(f"input_ids has shape {list(ids.shape)}, not [batch, tokens].")
    mask = _like(ids, given, "attention_mask")
    if mask is not None and (mask < 0).any():
        raise BridgeError(
            "attention_mask has negative values. Pass the tokenizer's, with 1 for a token and 0 for padding."
        )
    mask = torch.ones_like(ids) if mask is None else mask
    origins = mask.flatten().nonzero()[:, 0]
    if not len(origins):
        raise BridgeError("The batch has no tokens: it is empty, or attention_mask is 0 everywhere.")
    starts, positions = _starts_and_positions(ids, mask, origins, given)
    firsts = starts.nonzero()[:, 0]
    lengths = firsts.diff(append=torch.tensor([len(origins)]))
    if positions is None:
        positions = torch.arange(len(origins)) - firsts.repeat_interleave(lengths)
    tokens = ids.flatten()[origins]
    require_tokens(tokens, "input_ids", vocabulary)
    targets = _targets(ids, origins, starts, given)
    if targets is not None:
        require_tokens(targets[targets != IGNORED], "labels", vocabulary)
    return Documents((len(ids), ids.shape[1]), origins, lengths, tokens, positions, targets)


def _like(ids: torch.Tensor, given: Mapping[str, Any], name: str) -> torch.Tensor | None:
    if name not in given:
        return None
    tensor = as_integers(given[name], name)
    if tensor.shape != ids.shape and (name, tensor.shape) != ("position_ids", (1, ids.shape[1])):
        raise BridgeError(f"{name} has shape {list(tensor.shape)}, not that of input_ids, {list(ids.shape)}.")
    return tensor.expand_as(ids)


def _differs_from_last(values: torch.Tensor) -> torch.Tensor:
    return values.diff(prepend=values[:1] - 1) != 0


def _starts_and_positions(
    ids: torch.Tensor, mask: torch.Tensor, origins: torch.Tensor, given: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Whether each token begins a document, and the positions if they were given."""
    starts = _differs_from_last(origins // ids.shape[1])
    # Some collators number a row's documents in the mask, or apart from it.
    for numbers in (mask, _like(ids, given, "seq_idx")):
        starts |= False if numbers is None else _differs_from_last(numbers.flatten()[origins])
    if "cu_seq_lens_q" in given:
        starts |= torch.isin(origins, as_integers(given["cu_seq_lens_q"], "cu_seq_lens_q"))
    if "position_ids" in given and (axes := as_integers(given["position_ids"], "position_ids")).ndim == 3:
        # Time, row and column, which the model works out again. Only a document's first token has 0 in all.
        zero = _like(ids, {"position_ids": (axes[-3:] == 0).all(0)}, "position_ids")
        assert zero is not None
        return starts | zero.flatten()[origins].bool(), None
    if (stated := _like(ids, given, "position_ids")) is None:
        if (~starts[1:] & (origins.diff() > 1)).any():
            raise BridgeError(
                "attention_mask has padding between tokens, which transformers counts as distance unless it is given "
                "positions. To close the gaps, pass position_ids=attention_mask.cumsum(-1) - 1."
            )
        return starts, None
    positions = stated.flatten()[origins]
    steps = positions.diff(prepend=positions[:1])
    if (positions < 0).any() or (~starts & (steps > 1)).any():
        raise BridgeError(
            "position_ids are negative or skip ahead, and Megatron's rope only counts tokens. Count each document's "
            "tokens one by one, without its padding."
        )
    return starts | (steps < 1), positions


def _targets(
    ids: torch.Tensor, origins: torch.Tensor, starts: torch.Tensor, given: Mapping[str, Any]
) -> torch.Tensor | None:
    if (shifted := _like(ids, given, "shift_labels")) is not None:
        return shifted.flatten()[origins]
    if (labels := _like(ids, given, "labels")) is None:
        return None
    return labels.flatten()[origins].masked_fill(starts, IGNORED).roll(-1)

"""Log-probabilities and entropy from logits whose vocabulary is split over the tensor-parallel ranks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.megatron_args import padded_vocab_size
from mcore_bridge.batches.documents import IGNORED, as_integers, find_documents
from mcore_bridge.errors import BridgeError

_BLOCK_VALUES = 1 << 24  # how many logits are held in float32 at a time


class LogProbs(NamedTuple):
    log_probs: torch.Tensor
    entropy: torch.Tensor


@dataclass(frozen=True)
class _Share:
    """This rank's part of the vocabulary."""

    first: int
    tokens: int  # without the padding
    group: Any  # None if it has all
    temperature: float

    def blocks(self, logits: torch.Tensor, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Copies of the chosen rows' scaled logits."""
        step = max(_BLOCK_VALUES // logits.shape[-1], 1)
        for start in range(0, len(rows) if self.tokens else 0, step):
            part = slice(start, start + step)
            yield part, logits[rows[part], : self.tokens].float().div_(self.temperature)

    def reduce(self, values: torch.Tensor, operation: Any) -> torch.Tensor:
        if self.group is not None:
            dist.all_reduce(values, operation, group=self.group)
        return values

    def columns(self, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each target's column here, and whether it is here."""
        columns = targets[:, None] - self.first
        return columns.clamp(0, self.tokens - 1), (columns >= 0) & (columns < self.tokens)


def log_probs(
    arch: Architecture, group: Any, logits: torch.Tensor, inputs: Mapping[str, Any], temperature: float
) -> LogProbs:
    """`group` is that of the tensor-parallel ranks. `inputs` are the labels, and what marks their documents."""
    labels = as_integers(inputs["labels"], "labels")
    if arch.head:
        raise BridgeError("This model has a classification or value head, and so gives no probabilities of tokens.")
    if not 0 < temperature < math.inf:
        raise BridgeError(f"temperature is {temperature}, but it must be above 0. For greedy samples, pass 1.")
    if logits.ndim != 3 or logits.shape[:2] != labels.shape:
        raise BridgeError(
            f"The logits have shape {list(logits.shape)}, and the labels {list(labels.shape)}. Pass what the last "
            "pipeline stage returns for a batch without labels, and labels in the shape of your own input_ids."
        )
    given = {name: value for name, value in inputs.items() if value is not None}
    documents = find_documents(given | {"input_ids": torch.zeros_like(labels)}, arch.vocab_size)
    assert documents.targets is not None
    scored = documents.targets != IGNORED
    chosen = documents.origins, documents.targets, documents.origins.roll(-1)
    rows, targets, places = (own[scored].to(logits.device) for own in chosen)
    share = _share_of(arch.vocab_size, logits.shape[-1], group, temperature)
    results = _LogProbs.apply(logits.flatten(0, 1), rows, targets, share)
    return LogProbs(*(own.new_zeros(labels.numel()).index_copy(0, places, own).view(labels.shape) for own in results))


def _share_of(vocabulary: int, width: int, group: Any, temperature: float) -> _Share:
    padded = padded_vocab_size(vocabulary, group.size())
    if group.size() > 1 and width * group.size() == padded:
        first = group.rank() * width
        return _Share(first, min(max(vocabulary - first, 0), width), group, temperature)
    if width not in (vocabulary, padded):
        raise BridgeError(
            f"The logits have {width:,} columns, where this model's have {padded // group.size():,}. Only the last "
            "pipeline stage returns logits."
        )
    return _Share(0, vocabulary, None, temperature)


class _LogProbs(torch.autograd.Function):
    """Keeps only the logits for the backward pass. Four numbers a token cross between the ranks."""

    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor, share: _Share
    ) -> tuple[torch.Tensor, torch.Tensor]:
        peak = logits.new_full(rows.shape, -math.inf, dtype=torch.float32)
        sums = peak.new_zeros(3, len(rows))  # of the weights, of the weighted logits, and the target's logit
        for part, scaled in share.blocks(logits, rows):
            peak[part] = scaled.amax(-1)
        share.reduce(peak, dist.ReduceOp.MAX)
        for part, scaled in share.blocks(logits, rows):
            columns, is_here = share.columns(targets[part])
            sums[2, part] = scaled.sub_(peak[part, None]).gather(-1, columns).where(is_here, 0)[:, 0]
            weights = _finite(scaled).exp()
            sums[0, part], sums[1, part] = weights.sum(-1), weights.mul_(scaled).sum(-1)
        total, weighted, chosen = share.reduce(sums, dist.ReduceOp.SUM)
        entropy = total.log() - weighted / total
        context.save_for_backward(logits, rows, targets, peak + total.log(), entropy.clone())
        context.share = share
        return chosen - total.log(), entropy

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (logits, rows, targets, normaliser, entropy), share = context.saved_tensors, context.share
        of_chosen, of_entropy = (gradient[:, None] / share.temperature for gradient in gradients)
        result = torch.zeros_like(logits)
        for part, scaled in share.blocks(logits, rows):
            negated = _finite(scaled.sub_(normaliser[part, None])).exp().neg_()
            block = negated.mul_(scaled.add_(entropy[part, None]).mul_(of_entropy[part]).add_(of_chosen[part]))
            columns, is_here = share.columns(targets[part])
            block.scatter_add_(-1, columns, of_chosen[part] * is_here)
            result[rows[part], : share.tokens] = block.to(result.dtype)
        return result, None, None, None


def _finite(logs: torch.Tensor) -> torch.Tensor:
    """In place. A token that the caller has masked must add 0, and not 0 * inf."""
    return logs.clamp_(min=-1e4)

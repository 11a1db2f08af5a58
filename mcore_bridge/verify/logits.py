"""The precision check: the same tokens through two checkpoints, each in its own real library."""

import gc

import torch

from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.errors import BridgeError
from mcore_bridge.families.architecture import Architecture
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.runtime.model import torch_dtype
from mcore_bridge.runtime.ranks import device
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.verify.megatron_side import trace_megatron
from mcore_bridge.verify.prompt import make_tokens
from mcore_bridge.verify.report import TOLERANCES, LogitsReport
from mcore_bridge.verify.trace import EMBEDDING, LOGITS, Trace, layer_name
from mcore_bridge.verify.transformers_side import trace_transformers


def compare_logits(
    first: Checkpoint,
    second: Checkpoint,
    dtype: str = "float32",
    *,
    round_first_to: str | None = None,
    parallel: Parallel | None = None,
    ranks: Ranks | None = None,
) -> LogitsReport:
    """`round_first_to` is the dtype that the second was cast to, so that a wanted rounding is no difference."""
    ranks = ranks or Ranks()
    arch = first.model.arch
    for name, (ours, theirs) in arch.differences(second.model.arch).items():
        if name in ("layers", "hidden_size", "vocab_size", "head"):
            raise BridgeError(
                f"{first.path} has {name} = {ours} and {second.path} has {theirs}, so their logits cannot be compared."
            )
    tokenizer = first.description.tokenizer_folder or second.description.tokenizer_folder
    tokens, source = ranks.first(lambda: make_tokens(tokenizer, arch.vocab_size, arch.max_positions))

    def trace(checkpoint: Checkpoint, other: Checkpoint, round_to: str | None) -> Trace:
        gc.collect()  # One model at a time.
        dtypes = torch_dtype(dtype), torch_dtype(round_to) if round_to else None
        if checkpoint.format == huggingface.FORMAT:
            return ranks.first(lambda: trace_transformers(checkpoint, tokens, *dtypes, device()))
        return trace_megatron(checkpoint, _architecture(checkpoint, other), tokens, *dtypes, parallel or Parallel())

    stages = [EMBEDDING, *map(layer_name, range(arch.layers)), LOGITS]
    return judge(trace(first, second, round_first_to), trace(second, first, None), stages, source, dtype)


def _architecture(checkpoint: Checkpoint, other: Checkpoint) -> Architecture:
    """A checkpoint's config and its saved args must both hold, so run the one that is in doubt."""
    trained_as = checkpoint.trained_as
    return trained_as if trained_as and trained_as != other.model.arch else checkpoint.model.arch


def judge(expected: Trace, actual: Trace, stages: list[str], source: str, dtype: str) -> LogitsReport:
    errors = {name: _relative_error(expected[name], actual[name]) for name in stages}
    difference = (expected[LOGITS] - actual[LOGITS]).abs()
    largest = expected[LOGITS].abs().max().item()
    limit = TOLERANCES[dtype]
    passed = errors[LOGITS] <= limit
    return LogitsReport(
        passed=passed,
        max_difference=difference.max().item(),
        mean_difference=difference.mean().item(),
        largest_logit=largest,
        top1_agreement=(expected[LOGITS].argmax(-1) == actual[LOGITS].argmax(-1)).float().mean().item(),
        tolerance=limit * largest,
        first_departure=None if passed else _first_departure(expected, actual, stages, limit),
        layer_errors=errors,
        tokens=len(difference),
        input=source,
        dtype=dtype,
    )


def _relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    error = (expected - actual).abs().max() / expected.abs().max().clamp_min(1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def _first_departure(expected: Trace, actual: Trace, stages: list[str], limit: float) -> str:
    """Token by token, since a few huge activations would hide a fault in all the others."""
    for name in stages[:-1]:
        scale = expected[name].abs().amax(-1).clamp_min(1e-30)
        if not ((expected[name] - actual[name]).abs().amax(-1) / scale <= limit).all():
            return name
    return stages[-1]

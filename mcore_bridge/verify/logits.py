"""The precision check: the same tokens through two checkpoints, each in its own real library."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.paths import absolute
from mcore_bridge.modeling.model import torch_dtype
from mcore_bridge.modeling.vision import only_text, with_sample_image
from mcore_bridge.sizes import parse_size
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.transfer.memory import machine_bytes, used_bytes
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.verify.coverage import Choices, not_reached
from mcore_bridge.verify.float32 import engine_rounds, true_float32
from mcore_bridge.verify.megatron_side import trace_megatron, usual_spec
from mcore_bridge.verify.page import write_page
from mcore_bridge.verify.prompt import make_tokens
from mcore_bridge.verify.report import TOLERANCES, LogitsReport
from mcore_bridge.verify.router_ties import RouterTies
from mcore_bridge.verify.settings import compare_settings
from mcore_bridge.verify.trace import EMBEDDING, LOGITS, Run, Subject, Trace, layer_name, release_memory, token_errors
from mcore_bridge.verify.transformers_side import trace_transformers

# Loading holds the stored values, and copies of fused tensors, beside the model itself.
_LOADING_OVERHEAD = 2
_FASTER_STREAMED_BYTES = 2 << 30  # On a CPU, fresh memory for a whole model costs more than loading it in stages.
_ENGINE = "transformer_engine"
_TF32_STAYS_ON = (
    "Transformer Engine's layers, which this process can no longer run in true float32 (start it with "
    "NVIDIA_TF32_OVERRIDE=0, or use `mcore-bridge verify --logits`)"
)


@dataclass(frozen=True)
class CheckOptions:
    dtype: str = "float32"
    messages: Any = None
    max_memory: int | str | None = None
    report: str | None = None
    parallel: Parallel = field(default_factory=Parallel)
    ranks: Ranks = field(default_factory=Ranks)
    trust_remote_code: bool = False
    local_spec: bool = False  # whatever the checkpoints were written for


def compare_logits(first: Subject, second: Subject, options: CheckOptions) -> LogitsReport:
    with true_float32() if options.dtype == "float32" else nullcontext():
        return _compare(first, second, options)


def _compare(first: Subject, second: Subject, options: CheckOptions) -> LogitsReport:
    ranks, arch = options.ranks, first.checkpoint.model.arch
    paths = str(first.shown.path), str(second.shown.path)
    for name, (ours, theirs) in arch.differences(second.checkpoint.model.arch).items():
        if name in ("layers", "hidden_size", "vocab_size", "head"):
            raise BridgeError(
                f"{paths[0]} has {name} = {ours} and {paths[1]} has {theirs}, so they cannot be compared."
            )
    tokenizer = first.checkpoint.description.tokenizer_folder or second.checkpoint.description.tokenizer_folder
    tokens, source = ranks.first(lambda: make_tokens(tokenizer, arch.vocab_size, arch.max_positions, options.messages))
    dtype = torch_dtype(options.dtype)
    images = None
    if arch.tower and second.checkpoint.model.arch.tower:
        if arch.tower.image_token >= arch.vocab_size:
            raise BridgeError(
                f"{first.checkpoint.description.origin}: image_token_id is {arch.tower.image_token}, but the "
                f"vocabulary has {arch.vocab_size} tokens, so the model cannot be shown an image. Correct the id."
            )
        (tokens, images), source = with_sample_image(arch.tower, tokens), f"{source} and an image of noise"
        images["pixel_values"] = images["pixel_values"].to(dtype)
    elif tower := arch.tower or second.checkpoint.model.arch.tower:
        tokens = only_text(tower, tokens)
    is_far = any(in_bucket(side.checkpoint.path) for side in (first, second))
    streamed = is_far or ranks.first(lambda: _streams(first, dtype, options))
    run = Run(tokens, dtype, TOLERANCES[options.dtype], streamed, images, options.trust_remote_code)
    specs: list[str] = []
    gaps: set[str] = set()

    def trace(subject: Subject, other: Subject, ties: RouterTies | None) -> tuple[Trace, Choices]:
        release_memory()  # One model at a time.
        if subject.checkpoint.format == huggingface.FORMAT:
            return ranks.first(lambda: trace_transformers(subject, run))
        own = _architecture(subject.checkpoint, other.checkpoint)
        usual = ranks.each(lambda: usual_spec(subject.checkpoint, own))
        spec = "local" if options.local_spec or "local" in usual else _ENGINE
        calls_engine = spec == _ENGINE or own.moe is not None
        rounds = calls_engine and dtype == torch.float32 and any(ranks.each(engine_rounds))
        if rounds and spec == _ENGINE:
            spec = "local"
            gaps.add(_TF32_STAYS_ON)
        specs.append(spec)
        return trace_megatron(subject, own, replace(run, engine_rounds=rounds), options.parallel, spec, ties)

    # Ties are found in Megatron's router, so that side runs last.
    one, two = (first, second) if first.checkpoint.format == huggingface.FORMAT else (second, first)
    expected, choices = trace(one, two, None)
    ties = RouterTies(expected, run)
    actual, _ = trace(two, one, ties)
    found = {name: tokens for own in ranks.gather(ties.found) for name, tokens in own.items()}
    report = _judge(expected, actual, arch.layers, source, options.dtype, run.streamed, found)
    chosen: Choices = {}
    for layer, experts in (item for own in ranks.gather(choices) for item in own.items()):
        chosen.setdefault(layer, set()).update(experts)
    differences = compare_settings(first.shown, second.shown)
    report = replace(
        report,
        passed=report.passed and not differences,
        config_differences=differences,
        not_reached=[*not_reached((first, second), run, chosen), *gaps, *report.not_reached],
        layer_spec=" and ".join(dict.fromkeys(specs)) or None,
        device=device_name(),
        source_not_finite=_first_not_finite(expected if one is first else actual, list(report.layer_errors)),
    )
    if page := options.report:
        ranks.first(lambda: write_page(report, *paths, absolute(page)))
    return report


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def _streams(subject: Subject, dtype: torch.dtype, options: CheckOptions) -> bool:
    size = dtype.itemsize * sum(math.prod(info.shape) for info in subject.checkpoint.weights.tensors.values())
    room = min(machine_bytes(), parse_size(options.max_memory or 1 << 62, "max_memory")) - used_bytes()
    if torch.cuda.is_available():
        return size * _LOADING_OVERHEAD > min(room, torch.cuda.mem_get_info()[0])
    return size * _LOADING_OVERHEAD > room or size > _FASTER_STREAMED_BYTES


def _architecture(checkpoint: Checkpoint, other: Checkpoint) -> Architecture:
    """A checkpoint's config and its saved args must both hold, so run the one that is in doubt."""
    trained_as = checkpoint.trained_as
    return trained_as if trained_as and trained_as != other.model.arch else checkpoint.model.arch


def _judge(
    expected: Trace, actual: Trace, layers: int, source: str, dtype: str, streamed: bool, ties: dict[str, list[int]]
) -> LogitsReport:
    stages = [EMBEDDING, *map(layer_name, range(layers)), LOGITS]
    errors = {name: _relative_error(expected[name], actual[name]) for name in stages}
    difference = (expected[LOGITS] - actual[LOGITS]).abs()
    largest = expected[LOGITS].abs().max().item()
    limit = TOLERANCES[dtype]
    # A head of zeros gives the same logits whatever it is fed.
    passed = errors[LOGITS] <= limit and (largest > 0 or errors[stages[-2]] <= limit)
    gaps = ["the final norm, since all logits are zero"] if largest == 0 else []
    gaps += [f"faults that are smaller than the rounding of {dtype}"] if dtype != "float32" else []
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
        streamed=streamed,
        router_ties=ties,
        not_reached=gaps,
    )


def _first_not_finite(trace: Trace, stages: list[str]) -> str | None:
    if trace[LOGITS].isfinite().all():
        return None
    return next(name for name in stages if not trace[name].isfinite().all())


def _relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    error = (expected - actual).abs().max() / expected.abs().max().clamp_min(1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def _first_departure(expected: Trace, actual: Trace, stages: list[str], limit: float) -> str:
    departed = (name for name in stages[:-1] if not (token_errors(expected[name], actual[name]) <= limit).all())
    return next(departed, stages[-1])

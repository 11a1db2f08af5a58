"""The `average` command: a conversion whose source is the mean of several."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from mcore_bridge.conversion.request import Request
from mcore_bridge.errors import BridgeError


def request_for(flags: Namespace, request_of: Callable[[Namespace], Request]) -> Request:
    """Each source is resolved as `convert` would resolve it alone."""
    names, weights = flags.sources, flags.weights or [1.0] * len(flags.sources)
    if len(names) < 2:
        raise BridgeError("An average needs two checkpoints or more. Name them, and the output with --output_dir.")
    if "output_dir" not in flags:
        raise BridgeError("The output has no name. Give it with --output_dir.")
    if len(weights) != len(names):
        raise BridgeError(f"--weights has {len(weights)} numbers for {len(names)} checkpoints. Give one for each.")
    if not all(abs(weight) < 1e6 for weight in weights) or math.fsum(weights) < 1e-6:
        raise BridgeError("--weights must each be below a million, and add up to more than a millionth.")
    vars(flags).setdefault("to_hf", not getattr(flags, "to_mcore", False))
    requests = [request_of(Namespace(**vars(flags), source=name, merge_lora=True)) for name in names]
    terms = [(request.reading, weight) for request, weight in zip(requests, weights, strict=True)]
    shaping = {
        **requests[0].shaping,
        "averaged": [[name, weight] for name, weight in zip(_full(requests), weights, strict=True)],
    }
    ledger = requests[-1].ledger  # It has the files that resolving all of them took.
    return replace(requests[0], averaged=terms, shaping=shaping, ledger=ledger)


def _full(requests: list[Request]) -> list[str]:
    return [(request.reading.adapters or [request.reading.source])[-1] for request in requests]

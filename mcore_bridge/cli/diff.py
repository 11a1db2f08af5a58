"""The `diff` command."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.transformers4 import with_older_spellings
from mcore_bridge.cli import render
from mcore_bridge.cli.iterations import pick_saves
from mcore_bridge.cli.pairs import differing_settings, open_pair, tensors_to_compare
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import absolute
from mcore_bridge.storage.reading import reads_from_afar
from mcore_bridge.transfer.memory import budget_threads, peak_bytes
from mcore_bridge.transforms.finite import warnings_of
from mcore_bridge.verify.changes import Changes, Sums, measure_changes
from mcore_bridge.verify.heat_map import write_heat_map
from mcore_bridge.verify.preflight import require_place_for_report

_LISTED, _VALUE_WIDTH = 20, 60
# These tell which program wrote a config, and from where.
_NO_SETTINGS = ("transformers_version", "_name_or_path")


def run(flags: Namespace) -> int:
    """Its exit code is 0 whatever has moved: it measures, where `verify` judges."""
    pick_saves(flags, "first", "second")
    earlier_peak, read = peak_bytes(), Ledger()
    with show_progress() as progress, redirect_stdout(sys.stderr), read.reading():
        progress.begin("Reading the checkpoints")
        with read.recording():
            first, second = sides = open_pair(flags, merged=True)
            stores = tensors_to_compare(sides, flags, flags.skip)
        require_place_for_report(flags.report, read.stamps, None)
        threads = budget_threads(flags.max_memory, flags.threads, earlier_peak, reads_from_afar())[0]
        changes = measure_changes(stores[0], stores[1], progress, threads)
        read.require_unchanged()
    if not changes.tensors:
        name, reason = next(iter(changes.not_compared.items()))
        raise BridgeError(f"{first.path} and {second.path} have no tensor in common: {name} is {reason}. Name others.")
    found = [findings.by_tensor() for findings in changes.not_finite]
    for side, own in zip(sides, found, strict=True):
        side.account.warnings += warnings_of(own, side.path)
    settings, keys = differing_settings(first, second), _differing_keys(first, second)
    account = first.account + second.account
    remarks = [
        *_uncompared_lines(changes),
        *(
            f"The configs differ in {key}: {_shown(own['first'])} against {_shown(own['second'])}."
            for key, own in keys.items()
        ),
        *(f"The models compute differently: {difference}." for difference in settings),
        *render.account_lines(account),
    ]
    if flags.report:
        write_heat_map(changes, str(first.path), str(second.path), remarks, absolute(flags.report, to_be_made=True))
    report = {
        "first": str(first.path),
        "second": str(second.path),
        "compared": len(changes.tensors),
        "moved": sum(bool(sums.changed) for sums in changes.tensors.values()),
        "total": changes.total.figures(),
        "tensors": {name: sums.figures() for name, sums in changes.tensors.items()},
        "not_compared": changes.not_compared,
        "partly_compared": changes.partly_compared,
        "not_finite": dict(zip(("first", "second"), found, strict=True)),
        "config_keys": keys,
        "config_differences": list(map(asdict, settings)),
        **asdict(account),
    }
    return render.finish(flags.json, True, report, [*_ranked_lines(changes), *remarks])


def _ranked_lines(changes: Changes) -> Iterator[str]:
    moved = [(name, sums) for name, sums in changes.tensors.items() if sums.changed]
    if not moved:
        yield f"None of the {len(changes.tensors):,} tensors has moved."
        return

    def row(name: str, sums: Sums) -> str:
        return f"{sums.relative_norm:13.2e}  {sums.largest:14.2e}  {sums.changed / sums.values:14.2%}  {name}"

    yield f"{len(moved):,} of {len(changes.tensors):,} tensors have moved."
    yield "relative norm  largest change  values changed  tensor"
    yield row("(all tensors)", changes.total)
    yield from (row(*item) for item in moved[:_LISTED])
    if more := len(moved[_LISTED:]):
        yield f"and {more:,} more, which --json lists"


def _uncompared_lines(changes: Changes) -> Iterator[str]:
    for name, reason in changes.partly_compared.items():
        yield f"{name} has {reason}. The rows that both have were compared."
    yield from (f"Not compared: {name} ({reason})." for name, reason in list(changes.not_compared.items())[:_LISTED])
    if (more := len(changes.not_compared) - _LISTED) > 0:
        yield f"Not compared: {more:,} more, which --json lists."


def _differing_keys(first: Checkpoint, second: Checkpoint) -> dict[str, dict[str, Any]]:
    """Every key in which the two config.json differ, whether or not that changes what they compute."""
    if not (first.known_description and second.known_description):
        return {}
    sides = first.description, second.description
    # A conversion adds transformers 4's keys to a config, which is no difference.
    respells = all(side.is_supported for side in sides)
    configs = (with_older_spellings(side.config, side.model) if respells else side.config for side in sides)
    ours, theirs = (dict(_leaves(config)) for config in configs)
    pairs = {key: (ours.get(key), theirs.get(key)) for key in sorted(ours | theirs)}
    return {key: {"first": one, "second": two} for key, (one, two) in pairs.items() if one != two}


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        elif key not in _NO_SETTINGS and value is not None:
            yield prefix + key, value


def _shown(value: Any) -> str:
    text = "none given" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}..."

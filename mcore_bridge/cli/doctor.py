"""The `doctor` command. Each part of the report is printed once it is known, since the next may crash or hang."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mcore_bridge.cli import failures, render
from mcore_bridge.modeling.libraries import require_libraries, require_library
from mcore_bridge.pairings import USUAL, Installation, doubts, installed_versions
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.variables import variables
from mcore_bridge.version import __version__


class _Report:
    def __init__(self, as_json: bool) -> None:
        self.facts: dict[str, Any] = {"versions": {}, "nodes": [], "layer_spec": None, "warnings": [], "trials": []}
        self._stream = None if as_json else sys.stdout

    def show(self, lines: Iterable[str]) -> None:
        if self._stream and (listed := list(lines)):
            render.show(listed, self._stream)

    def row(self, name: str, value: object) -> None:
        self.show([f"{name:<23} {value}"])


def run(flags: Namespace, ranks: Ranks) -> int:
    report = _Report(flags.json)
    try:
        with redirect_stdout(sys.stderr), _scratch() as folder:
            _describe(report, ranks)
            passed = _try_models(report, folder, ranks)
    except Exception as error:
        if ranks.size > 1 and not failures.was_shared(error, ranks):
            raise
        return failures.report(error, flags.json, known=report.facts)
    verdict = "This machine works." if ranks.size == 1 else f"All {ranks.size} ranks work."
    wrong = "This machine computes wrong results. Suspect its driver, or the builds of torch and Transformer Engine."
    return render.finish(flags.json, passed, report.facts, ["", verdict if passed else wrong])


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder of this rank's own, which also takes what the compilers would keep."""
    with (
        tempfile.TemporaryDirectory(prefix="mcore-bridge-doctor-", ignore_cleanup_errors=True) as folder,
        variables(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TRITON_CACHE_DIR=f"{folder}/triton"),
    ):
        yield Path(folder)


def _describe(report: _Report, ranks: Ranks) -> None:
    versions = {"mcore-hf-bridge": __version__} | installed_versions()
    report.facts["versions"] = versions
    for name in dict.fromkeys(["mcore-hf-bridge", "Python", *USUAL, *versions]):
        if name != "triton" or "triton" in versions or "pytorch-triton" not in versions:
            report.row(name, versions.get(name, "not installed"))
    warnings = report.facts["warnings"]

    def warn(own: list[str]) -> None:
        warnings.extend(dict.fromkeys(message for messages in ranks.gather(own) for message in messages))

    with ExitStack() as stack:
        stack.callback(lambda: report.show(f"Warning: {message}" for message in warnings))
        warn(doubts(Installation(versions)))
        ranks.on_all(lambda: require_library("torch"))
        from mcore_bridge.doctor import machine
        from mcore_bridge.modeling.engine import engine_obstacle

        warnings += machine.version_doubts(ranks.gather(versions))
        nodes = ranks.each(machine.this_node)
        for node in {node.host: node for node in nodes}.values():
            report.facts["nodes"].append(asdict(node))
            report.row(node.host, node)
        ranks.on_all(require_libraries)
        warn(machine.device_doubts(nodes[ranks.rank]))
        obstacle = engine_obstacle()
        report.facts["layer_spec"] = spec = "local" if obstacle else "transformer_engine"
        report.row("layer spec", f"{spec} (Transformer Engine: {obstacle})" if obstacle else spec)


def _try_models(report: _Report, folder: Path, ranks: Ranks) -> bool:
    from mcore_bridge.doctor.specimens import KINDS
    from mcore_bridge.doctor.trials import run_trial

    passed = True
    for kind in KINDS:
        trial = run_trial(kind, folder / kind, ranks)
        report.facts["trials"].append({"passed": trial.passed, **asdict(trial)})
        report.show(["", *trial.sentences])
        passed &= trial.passed
    return passed

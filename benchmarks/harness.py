"""Times commands against one another, in one run and in turns."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BRIDGE = (sys.executable, "-m", "mcore_bridge")
HERE = Path(__file__).parent

Command = Sequence[str | Path]

# Linux counts the parent's memory into a child's peak, so a small process stands between the two.
_LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


# The last thing that a dry run does is to find that terabytes do not fit on this disk.
_PLANNING = """
import os, sys
from mcore_bridge import ExportArguments, export
try:
    to_mcore = not os.path.exists(sys.argv[1] + "/latest_checkpointed_iteration.txt")
    options = {"to_mcore": to_mcore, "optimizer_state": sys.argv[2] == "True"}
    export(ExportArguments(checkpoint=sys.argv[1], dry_run=True, **options))
except OSError as error:
    if "more bytes" not in str(error):
        raise
"""


@dataclass(frozen=True)
class Measure:
    times: Sequence[float]
    peak_mib: float

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s ({min(self.times):.2f}-{max(self.times):.2f}) {self.peak_mib:7,.0f} MiB"


def run_once(command: Command) -> Measure:
    """The whole process, from its start to the end of a `sync`."""
    os.sync()
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)], capture_output=True, text=True)
    os.sync()
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
    return Measure([seconds], int(done.stdout) / 1024)


def warm(*paths: Path) -> None:
    """Read the inputs into the page cache, so that no side pays for what another has read."""
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                with file.open("rb", buffering=0) as stream:
                    while stream.read(1 << 24):
                        pass


def chill(*paths: Path) -> None:
    """Drop the inputs from the page cache, so that each side reads them from the disk."""
    for file in (file for path in paths for file in path.rglob("*") if file.is_file()):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(
    commands: Mapping[str, Command],
    inputs: Sequence[Path],
    output: Path | Callable[[], None],
    rounds: int,
    prepare: Callable[..., None] = warm,
) -> dict[str, Measure]:
    """Each writes `output`, which is removed between runs, or a function removes it. A first round is not counted."""
    runs: dict[str, list[Measure]] = {name: [] for name in commands}
    names = list(commands)
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            prepare(*inputs)
            runs[name].append(run_once(commands[name]))
            if callable(output):
                output()
            else:
                shutil.rmtree(output, ignore_errors=True)
    results = {
        name: Measure([run.seconds for run in done[1:]], max(run.peak_mib for run in done))
        for name, done in runs.items()
    }
    for name, measure in results.items():
        print(f"  {name:<34}{measure}", flush=True)
    return results


def copy_command(source: Path, output: Path) -> Command:
    return ["cp", "-rL", "--reflink=never", source, output]


def largest_file(folder: Path) -> Path:
    return max(folder.rglob("*"), key=lambda path: path.stat().st_size)


def direct_copy_command(source: Path, output: Path) -> Command:
    """Of the weights alone, past the page cache."""
    return ["sh", "-c", 'mkdir "$1" && dd if="$0" of="$1/copy" bs=8M oflag=direct', largest_file(source), output]


def planning_command(source: Path, optimizer_state: bool = False) -> Command:
    return [sys.executable, "-c", _PLANNING, source, str(optimizer_state)]


def installed(script: str, *words: str) -> str:
    """Where a script of `.ci` keeps what it installs on first use."""
    return subprocess.check_output([HERE.parent / ".ci" / script, *words], text=True).strip()


def hub_folder(model: str) -> Path:
    from mcore_bridge.formats.huggingface.hub import locate

    return locate(model, weights=True)


class Scores:
    """Figures beside their targets."""

    def __init__(self) -> None:
        self.rows: list[dict[str, object]] = []

    def add(
        self, name: str, value: float, unit: str, *, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
        target = f"at most {at_most:g}" if at_most else f"at least {at_least:g}" if at_least else ""
        self.rows.append({"name": name, "value": round(value, 2), "unit": unit, "target": target, "met": met})
        verdict = f"  ({target}: {'met' if met else 'MISSED'})" if target else ""
        print(f"  {name}: {value:,.2f} {unit}{verdict}", flush=True)


@contextmanager
def benchmark(description: str | None, rounds: int = 5) -> Iterator[tuple[argparse.Namespace, Path, Scores]]:
    """The common flags, a scratch folder that is removed afterwards, and the scores to fill in."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--json", type=Path, help="write the scores to this file too")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package, like the other tools, is compiled once.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(f"{os.cpu_count()} cores ({platform.machine()}), {memory:.0f} GiB; median (range) of {options.rounds} rounds")
    scores = Scores()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        yield options, Path(folder), scores
    if options.json:
        options.json.write_text(json.dumps(scores.rows, indent=2))

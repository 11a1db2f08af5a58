"""python -m fuzz TARGET [libFuzzer's flags], after `pip install atheris`. A failing input is saved as crash-*."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mcore_bridge", "zipfile"]):
    from fuzz.targets import TARGETS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        raise SystemExit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    target = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch), Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(target.seeds(folder)):
            assert target.accepts(folder, seed)
            (corpus / str(number)).write_bytes(seed)
        limits = ["-max_total_time=60", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
        atheris.Setup([sys.argv[0], str(corpus), *limits, *sys.argv[2:]], lambda data: target.accepts(folder, data))
        atheris.Fuzz()


main()

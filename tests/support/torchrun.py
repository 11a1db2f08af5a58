"""Real torchrun on the loopback interface. A launch costs seconds, so one runs many cases."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def torchrun(ranks, *command, timeout=600):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "--nproc-per-node",
        ranks,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
        "--local-addr",
        "127.0.0.1",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *map(str, (*launch, *command))],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        out, err = process.communicate(timeout=timeout)
    except BaseException:
        process.terminate()  # torchrun ends its ranks.
        print(process.communicate(timeout=60)[1][-6000:])
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


class Cases:
    """Runs `cases`, a dict of name: (function, keyword arguments), in `tests.workers.<worker>`."""

    def __init__(self, worker, ranks, cases, folder):
        self._folder, self._ranks = folder, ranks
        (folder / "cases.json").write_text(json.dumps(cases, default=str))
        self._run = torchrun(ranks, "-m", f"tests.workers.{worker}", folder)

    def check(self, name):
        """Passes only if every rank ran the case to its end."""
        if not all((self._folder / f"{name}.{rank}.passed").exists() for rank in range(self._ranks)):
            failures = [path.read_text() for path in sorted(self._folder.glob("*.failed"))]
            pytest.fail(f"{name} did not pass.\n" + ("\n".join(failures) or self._run.stderr[-6000:]), pytrace=False)

"""Real torchrun on the loopback interface."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]


@contextmanager
def _alone():
    """xdist's workers take turns, since one launch already has as many ranks as a small machine has cores."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID", os.getpid())
    with open(Path(tempfile.gettempdir(), f"mcore-bridge-tests-{run}.lock"), "w") as lock:
        left = signal.setitimer(signal.ITIMER_REAL, 0)  # The wait does not count towards the test's timeout.
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.setitimer(signal.ITIMER_REAL, *left)
        yield


@_alone()
def torchrun(ranks, *command, timeout=600, env=None):
    assert "QUICK_TEST" not in os.environ, "A test that starts torchrun needs @pytest.mark.slow."
    addresses = "--master-addr", "127.0.0.1", "--master-port", free_port(), "--local-addr", "127.0.0.1"
    process = subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *map(str, ("--nproc-per-node", ranks, *addresses, *command))],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (env or {}),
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

"""Another tool, running in an environment of its own on the pretended GPU."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# No telemetry, no hub, and loopback only.
QUIET = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "ONE_LOGGER_ENABLED": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "LOG_LEVEL": "WARNING",
    # Not the project's root: ms-swift has a package of our name.
    "PYTHONPATH": os.pathsep.join(map(str, (HERE.parent / "pretend_gpu", HERE / "drivers"))),
}


class PeerFailed(AssertionError):
    pass


class Peer:
    """Calls the functions of a module in `drivers`."""

    def __init__(self, python, driver, folder):
        self._folder = folder
        reading, writing = os.pipe()
        with open(folder / "driver.log", "w") as log:
            self._process = subprocess.Popen(
                [python, "-m", driver, str(writing)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | QUIET,
                pass_fds=[writing],
                text=True,
                bufsize=1,
            )
        os.close(writing)
        self._answers = os.fdopen(reading)

    def __call__(self, function, ranks=1, **arguments):
        logs = Path(tempfile.mkdtemp(dir=self._folder))
        print(json.dumps([function, arguments, ranks, logs], default=str), file=self._process.stdin)
        if not json.loads(self._answers.readline() or "false"):
            files = sorted(logs.glob("*.log")) or [self._folder / "driver.log"]
            raise PeerFailed("\n".join(line[:400] for file in files for line in file.read_text().splitlines()[-60:]))

    def close(self):
        self._process.stdin.close()
        self._process.wait()
        self._answers.close()

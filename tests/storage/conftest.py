import subprocess
import sys

import pytest

from tests.support.faults import contents

BRIDGE = (sys.executable, "-m", "mcore_bridge")


@pytest.fixture(scope="session")
def large(tiny):
    """A MoE of 33 MB, whose embedding and head each take several parts of an upload."""
    return tiny("qwen3_moe", hidden_size=128, vocab_size=60_003)


@pytest.fixture
def on_disk(cli, tmp_path):
    """`on_disk(source, *flags)` is what that conversion writes to a disk, by name."""

    def get(source, *flags):
        output = tmp_path / f"on-disk-{len(list(tmp_path.iterdir()))}"
        cli.ok("convert", source, output, *flags)
        return contents(output)

    return get


@pytest.fixture
def start():
    """Starts the command line in a process of its own, which ends with the test."""
    processes = []

    def run(*words, before=()):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen([*before, *BRIDGE, *map(str, words)], **pipes))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.communicate()

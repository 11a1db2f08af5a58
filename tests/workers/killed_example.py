"""Runs a script, and kills each rank in the middle of the second save, when its files are written but not in place."""

import os
import runpy
import signal
import sys

from mcore_bridge.transfer.delivery import Delivery

commit, saves = Delivery.commit, []


def dying(*arguments):
    if saves:
        os.kill(os.getpid(), signal.SIGKILL)
    saves.append(commit(*arguments))


if __name__ == "__main__":
    Delivery.commit = dying
    runpy.run_path(sys.argv.pop(1), run_name="__main__")

"""`mcore-bridge export` as a script, for torchrun and container jobs. It takes the same flags."""

import sys

from mcore_bridge.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["export", *sys.argv[1:]]))

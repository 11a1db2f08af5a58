"""`mcore-bridge unify` as a script, for container jobs. It takes the same flags."""

import sys

from mcore_bridge.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["unify", *sys.argv[1:]]))

"""The entry point: errors become a message and an exit code here, and nowhere else."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mcore_bridge.cli import commands, render
from mcore_bridge.cli.parser import parse
from mcore_bridge.errors import BridgeError

_BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in words
    try:
        flags = parse(words or ["--help"])
        as_json = flags.json
        with _quiet_libraries():
            return getattr(commands, flags.command)(flags)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (BridgeError, OSError) as error:
        render.show([f"error: {error}"], sys.stderr)
        if as_json:
            render.show_json({"ok": False, "error": str(error)})
        return _BAD_INPUT
    except KeyboardInterrupt:
        render.show(["Interrupted. The same command resumes a conversion where it stopped."], sys.stderr)
        return _INTERRUPTED


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Megatron warns of each optional package that it lacks. MCORE_BRIDGE_VERBOSE=1 shows it all."""
    if os.environ.get("MCORE_BRIDGE_VERBOSE"):
        yield
        return
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)

"""Where whatever goes wrong in a command becomes one line and an exit code."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from mcore_bridge.cli import render
from mcore_bridge.cli.streams import forgiving_streams
from mcore_bridge.errors import BridgeError, LostRank, Unreachable, first_line
from mcore_bridge.transfer.ranks import Ranks

BAD_INPUT, CRASHED, INTERRUPTED, BROKEN_PIPE = 2, 3, 130, 141
LOST_RANK, UNREACHABLE = 4, 5


def guarded(command: Callable[[], int], as_json: bool = False, prints_its_result: bool = False) -> int:
    """The command's exit code. Python's own for a crash is 1, which here means that a check found a difference."""
    with forgiving_streams() as out:
        try:
            code = command()
        except KeyboardInterrupt:
            render.show(["Interrupted. The same command resumes a conversion where it stopped."], sys.stderr)
            return INTERRUPTED
        except SystemExit:  # after --help
            raise
        except BaseException as error:
            return report(error, as_json)
        out.flush()
        if isinstance(out.error, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            return code or BROKEN_PIPE
        if out.error:
            render.show([f"error: The result could not be printed: {out.error}"], sys.stderr)
            return code or (BAD_INPUT if as_json or prints_its_result else 0)
        return code


def was_shared(error: BaseException | None, ranks: Ranks) -> bool:
    """Whether this error, or its cause, was raised on every rank."""
    return error is not None and (error is getattr(ranks, "shared_error", None) or was_shared(error.__cause__, ranks))


def exit_code(error: BaseException) -> int:
    """A scheduler that is to retry only what may work the next time asks for two more codes."""
    if os.environ.get("MCORE_BRIDGE_DETAILED_EXIT") and isinstance(error, LostRank | Unreachable):
        return LOST_RANK if isinstance(error, LostRank) else UNREACHABLE
    return BAD_INPUT if isinstance(error, BridgeError | OSError) else CRASHED


def report(error: BaseException, as_json: bool, where: str = "", known: Mapping[str, Any] | None = None) -> int:
    """Tells the error, and returns its exit code. `known` is what the command had found out by then."""
    if os.environ.get("MCORE_BRIDGE_VERBOSE"):
        traceback.print_exception(error)
    if isinstance(error, BridgeError | OSError | LostRank):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "The memory ran out. Allow the job more, or state what it has with --max_memory."
    else:
        cause = f"{type(error).__name__}: {first_line(error)}".rstrip(".: ")
        message = f"The job crashed with {cause}. MCORE_BRIDGE_VERBOSE=1 shows where."
    render.show([f"error{where}: {message}"], sys.stderr)
    if as_json:
        render.show_json({"ok": False, "error": message, **(known or {})})
    return exit_code(error)

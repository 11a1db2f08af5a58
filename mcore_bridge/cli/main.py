"""The entry point, where errors become a message and an exit code."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

from mcore_bridge.cli import commands, render
from mcore_bridge.cli.parser import parse
from mcore_bridge.errors import BridgeError
from mcore_bridge.launch import job_ranks
from mcore_bridge.transfer.ranks import Ranks, under_torchrun

_BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    with _quiet_libraries(), job_ranks(_builds_a_model(words)) as ranks:
        try:
            with _only_rank_0_prints(ranks):
                flags = ranks.own(lambda: parse(words))
                code = getattr(commands, flags.command)(flags, ranks)
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _BROKEN_PIPE
        except (BridgeError, OSError) as error:
            # If the other ranks do not know of it, nobody else can tell it, and they will not come to meet us.
            alone = ranks.size > 1 and not _was_shared(error, ranks)
            if alone or ranks.rank == 0:
                _report(error, words, f" on rank {ranks.rank}" if alone else "")
            if alone:
                return _BAD_INPUT
            code = _BAD_INPUT
        except KeyboardInterrupt:
            render.show(["Interrupted. The same command resumes a conversion where it stopped."], sys.stderr)
            return _INTERRUPTED
        ranks.gather(None)  # torchrun ends all ranks as soon as one exits, and rank 0 may still be printing.
        return code


def _was_shared(error: BaseException, ranks: Ranks) -> bool:
    return getattr(ranks, "shared_error", None) in {error, error.__cause__} - {None}


def _report(error: Exception, words: Sequence[str], where: str) -> None:
    render.show([f"error{where}: {error}"], sys.stderr)
    for flag, value in zip(words, [*words[1:], ""], strict=True):
        if flag in ("--json", "--json=true") and value.lower() != "false":
            render.show_json({"ok": False, "error": str(error)})


def _builds_a_model(words: Sequence[str]) -> bool:
    if not under_torchrun():
        return False
    with suppress(BridgeError):
        flags = vars(parse(list(words)))
        return bool(flags.get("test_convert_precision") or flags.get("logits") or flags.get("via") == "model")
    return False


@contextmanager
def _only_rank_0_prints(ranks: Ranks) -> Iterator[None]:
    if ranks.rank == 0:
        yield
        return
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield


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

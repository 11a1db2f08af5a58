"""The entry point of the command line."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

from mcore_bridge.cli import commands, failures
from mcore_bridge.cli.parser import parse
from mcore_bridge.errors import BridgeError
from mcore_bridge.launch import job_ranks
from mcore_bridge.transfer.ranks import Ranks, under_torchrun
from mcore_bridge.variables import variables


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # The process is ours. With torch imported, the last collections would take a second.
        atexit.register(gc.freeze)
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    return failures.guarded(
        lambda: _run(words), _wants_json(words), words[0] in ("inspect", "diff", "families", "doctor")
    )


def _run(words: list[str]) -> int:
    # With huge pages for torch's tensors, the logits check takes a quarter less time.
    huge_pages = variables(THP_MEM_ALLOC_ENABLE=os.environ.get("THP_MEM_ALLOC_ENABLE", "1"))
    with _quiet_libraries(), huge_pages, job_ranks(_builds_a_model(words)) as ranks:
        try:
            with _only_rank_0_prints(ranks):
                flags = ranks.on_all(lambda: parse(words))
                code = getattr(commands, flags.command)(flags, ranks)
        except Exception as error:
            # If the other ranks do not know of it, nobody else can tell it, and they will not come to meet us.
            if ranks.size > 1 and not failures.was_shared(error, ranks):
                return failures.report(error, _wants_json(words), f" on rank {ranks.rank}")
            code = failures.report(error, _wants_json(words)) if ranks.rank == 0 else failures.exit_code(error)
        ranks.gather(None)  # torchrun ends all ranks as soon as one exits, and rank 0 may still be printing.
        return code


def _wants_json(words: Sequence[str]) -> bool:
    pairs = zip(words, [*words[1:], ""], strict=True)
    return any(flag in ("--json", "--json=true") and value.lower() != "false" for flag, value in pairs)


def _builds_a_model(words: Sequence[str]) -> bool:
    if not under_torchrun():
        return False
    with suppress(BridgeError):
        flags = vars(parse(list(words)))
        checks = flags.get("test_convert_precision") or flags.get("logits") or flags["command"] == "doctor"
        return bool(checks or flags.get("via") == "model")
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
    """Hide the libraries' start-up warnings.

    Megatron warns of each optional package that it lacks. MCORE_BRIDGE_VERBOSE=1 shows it all.
    """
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

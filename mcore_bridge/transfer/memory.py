"""How much memory there is, and how many threads a budget allows."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from mcore_bridge.errors import BridgeError
from mcore_bridge.sizes import format_size, parse_size
from mcore_bridge.transfer.cgroups import memory_limits
from mcore_bridge.transfer.threads import default_threads

# A thread's buffer, and the most that the stores between it and the source hold for one block.
THREAD_BYTES = 32 << 20
# With files that are far: what a thread fetches ahead, its batch and its part of an upload; and the client's own.
_FAR_THREAD_BYTES, _CLIENT_BYTES = 24 << 20, 64 << 20
_MARGIN = 1.02  # so that the size in a refusal, which is rounded, does for the next run


def used_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """The most that this process has held. psutil does not tell, and Linux's `ru_maxrss` may be a parent's."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine_bytes() -> int:
    """What this process could hold in all: the machine's available memory, or less in a container or a Slurm job."""
    own = used_bytes()
    limits = (limit - max(held - own, 0) for limit, held in memory_limits())
    return min([psutil.virtual_memory().available + own, *limits])


def budget_threads(
    max_memory: int | str | None, threads: int | None, earlier_peak: int, far: bool = False
) -> tuple[int, int]:
    """The threads to use, and the most memory that the job takes with them. Call it after planning.

    Planning's peak counts if it rose above `earlier_peak`, which the process had reached before this job.
    """
    if threads is not None and threads < 1:
        raise BridgeError(f"threads is {threads}, but it must be at least 1.")
    used, threads = used_bytes(), threads or default_threads(far)
    planning = peak if (peak := peak_bytes()) > earlier_peak else used
    used, each = used + far * _CLIENT_BYTES, THREAD_BYTES + far * _FAR_THREAD_BYTES
    if max_memory is not None:
        budget = parse_size(max_memory, "max_memory")
        threads = min(threads, (budget - used) // each)
        if threads < 1 or planning > budget:
            needed = max(used + each, planning) * _MARGIN
            why = "to plan" if planning > used + each else "with a single thread"
            raise BridgeError(
                f"max_memory is {max_memory}, but this job needs {format_size(needed)} {why}. Allow it that much."
            )
    return threads, max(used + threads * each, planning)

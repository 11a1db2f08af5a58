"""A queue of jobs on a few threads. Reads, writes, checksums and numpy all release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import islice
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 8


def default_threads(far: bool = False) -> int:
    """Where files are `far`, threads mostly wait, so their number need not follow the cores."""
    if far:
        return _MOST_THREADS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 4), _MOST_THREADS)


def run_all(jobs: Iterable[Job], work: Callable[[Job], object], threads: int | None = None) -> None:
    """Start the jobs in order. After an error or Ctrl-C no other starts, and the running ones end."""
    queue, lock, stop = iter(jobs), threading.Lock(), threading.Event()

    def drain() -> None:
        while not stop.is_set():
            with lock:  # A generator may run on only one thread at a time.
                taken = list(islice(queue, 1))
            if not taken:
                return
            work(taken[0])

    threads = threads or default_threads()
    if threads == 1:  # On the caller's thread, which may hold a CUDA device or a torch mode.
        drain()
        return
    with ThreadPoolExecutor(threads) as pool:
        try:
            workers = [pool.submit(copy_context().run, drain) for _ in range(threads)]
            wait(workers, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def in_order(jobs: Iterable[Job], work: Callable[[Job], Result], threads: int) -> Generator[Result, None, None]:
    """Each job's result in turn, while the threads work on as many of the next ones. Close it when done."""
    if threads == 1:
        yield from map(work, jobs)
        return
    queue, pool = iter(jobs), ThreadPoolExecutor(threads)
    try:
        started = deque(pool.submit(copy_context().run, work, job) for job in islice(queue, threads))
        while started:
            result = started.popleft().result()
            started.extend(pool.submit(copy_context().run, work, job) for job in islice(queue, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)

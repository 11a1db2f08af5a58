"""Keeps Python's cycle collector out of planning and of large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector.

    A large plan, like torch and Megatron themselves, is millions of objects and no garbage, and the collector
    would walk them again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

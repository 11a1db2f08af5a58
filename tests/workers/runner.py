"""What each rank of a launch runs. See `tests.support.launches`."""

import faulthandler
import gc
import json
import os
import sys
import time
import traceback
import zlib
from datetime import timedelta
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from mcore_bridge.modeling.ranks import world

SECONDS_FOR_A_CASE = 300


class Call(NamedTuple):
    worker: ModuleType
    name: str
    arguments: dict
    folder: Path

    @property
    def sizes(self):
        """Consecutive calls for which this is equal keep Megatron's groups, since NCCL is slow to set one up."""
        if not getattr(self.worker, "SHARES_GROUPS", False):
            return object()
        return {name: size for name, size in self.arguments.get("options", {}).items() if "parallel_size" in name}


def share_one_loop():
    """Each gloo group polls in a thread of its own, and so do the hundreds that models of earlier cases still hold."""
    make, device = dist.ProcessGroupGloo.__init__, dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")

    def on_the_device(self, store, rank, size, timeout):
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [device], timeout
        make(self, store, rank, size, options)

    dist.ProcessGroupGloo.__init__ = on_the_device


def join():
    share_one_loop()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # As many trainers do, it leaves the choice of NCCL to torch.
    dist.init_process_group(None if torch.cuda.is_available() else "gloo", timeout=timedelta(seconds=240))
    world()  # Its group serves all cases.


def passes(call):
    """A failure ends the launch if another rank may be waiting in a collective, or if the GPU no longer works."""
    faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
    torch.manual_seed(0)
    MTPLossLoggingHelper.tracker.clear()  # Megatron sizes it for the first model of the process.
    try:
        getattr(call.worker, call.name)(**call.arguments)
    except BaseException as error:
        (call.folder / f"{dist.get_rank()}.failed").write_text(f"On rank {dist.get_rank()}:\n{traceback.format_exc()}")
        if not all_failed_here(call.folder, error):
            raise
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return False
    return True


def all_failed_here(folder, error):
    """Whether every rank fails at the same line within a few seconds. They tell it by files, not by a collective."""
    place = zlib.crc32("".join(traceback.format_tb(error.__traceback__)).encode())
    (folder / f"{dist.get_rank()}.at-{place}").touch()
    for _ in range(50):
        if len(list(folder.glob(f"*.at-{place}"))) == dist.get_world_size():
            return True
        time.sleep(0.1)
    return False


def run_cases(launch):
    calls = []
    for function, arguments, folder in json.loads((launch / "calls.json").read_text()):
        worker, name = function.split(".")
        calls.append(Call(import_module(f"tests.workers.{worker}"), name, arguments, Path(folder)))
    join()
    groups = dist.distributed_c10d._world.pg_map
    lasting = set(groups)
    gc.freeze()  # So that each collection looks only at what the cases made.
    (launch / "started").touch()
    for call, following in zip_longest(calls, calls[1:]):
        passed = passes(call)
        dist.barrier()
        if not (passed and following and call.sizes == following.sizes):
            parallel_state.destroy_model_parallel()
            # Megatron forgets its groups but leaves them open, and their threads would soon crowd the CPU.
            for group in () if getattr(call.worker, "KEEPS_GROUPS", False) else groups.keys() - lasting:
                dist.destroy_process_group(group)
        gc.collect()
        if passed:
            (call.folder / f"{dist.get_rank()}.passed").touch()
        dist.barrier()  # A failure in the next case ends all ranks at once.
    dist.destroy_process_group()


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]))

"""What each rank of a launch runs. See `tests.support.launches`."""

import faulthandler
import gc
import json
import os
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mcore_bridge.modeling.ranks import world

SECONDS_FOR_A_CASE = 300


def run_cases(launch):
    calls = []
    for function, arguments, folder in json.loads((launch / "calls.json").read_text()):
        worker, name = function.split(".")
        calls.append((import_module(f"tests.workers.{worker}"), name, arguments, Path(folder)))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(seconds=240))
    world()  # Its group serves all cases.
    groups = dist.distributed_c10d._world.pg_map
    lasting = set(groups)
    gc.freeze()  # So that each collection looks only at what the cases made.
    (launch / "started").touch()
    for worker, name, arguments, folder in calls:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        torch.manual_seed(0)
        try:
            getattr(worker, name)(**arguments)
        except BaseException:
            (folder / f"{dist.get_rank()}.failed").write_text(f"On rank {dist.get_rank()}:\n{traceback.format_exc()}")
            raise
        dist.barrier()
        parallel_state.destroy_model_parallel()
        # Megatron forgets its groups but leaves them open, and their threads would soon crowd the CPU.
        for group in () if getattr(worker, "KEEPS_GROUPS", False) else groups.keys() - lasting:
            dist.destroy_process_group(group)
        gc.collect()
        (folder / f"{dist.get_rank()}.passed").touch()
        dist.barrier()  # A failure in the next case ends all ranks at once.
    dist.destroy_process_group()


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]))

"""The loop that each rank of a worker runs. See `tests.support.torchrun.Cases`."""

import gc
import json
import os
import re
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mcore_bridge.runtime.ranks import world


def run_cases(functions, keep_groups=False):
    folder = Path(sys.argv[1])
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(seconds=240))
    torch.manual_seed(0)
    world()  # Its group serves all cases.
    groups = dist.distributed_c10d._world.pg_map
    lasting = set(groups)
    gc.freeze()  # So that each collection looks only at what the cases made.
    for name, (function, arguments) in json.loads((folder / "cases.json").read_text()).items():
        if not re.search(os.environ.get("ONLY_CASES", ""), name):  # for working on a few
            continue
        try:
            functions[function](**arguments)
        except BaseException:
            # The other ranks may be inside a collective, so nothing after this could be trusted.
            (folder / f"{name}.{dist.get_rank()}.failed").write_text(f"In {name}:\n{traceback.format_exc()}")
            raise
        (folder / f"{name}.{dist.get_rank()}.passed").touch()
        dist.barrier()
        parallel_state.destroy_model_parallel()
        # Megatron forgets its groups but leaves them open, and their threads would soon crowd the CPU.
        for group in () if keep_groups else groups.keys() - lasting:
            dist.destroy_process_group(group)
        gc.collect()
    dist.destroy_process_group()

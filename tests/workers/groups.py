"""For launches with dozens of cases."""

import gc

import torch.distributed as dist
from megatron.core import parallel_state

from mcore_bridge.runtime.ranks import world


def closing_its_groups(case):
    """Megatron forgets its process groups but leaves them open, and their threads would soon crowd the CPU."""

    def run(**arguments):
        world()  # Its group serves all cases.
        groups = dist.distributed_c10d._world.pg_map
        before = set(groups)
        case(**arguments)
        parallel_state.destroy_model_parallel()
        for group in groups.keys() - before:
            dist.destroy_process_group(group)
        gc.collect()

    return run


def closing_their_groups(functions):
    gc.freeze()  # So that each collection looks only at what the cases made.
    return {name: closing_its_groups(case) for name, case in functions.items() if callable(case)}

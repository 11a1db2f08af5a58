"""Cases for the tests of the launches themselves."""

import os
from pathlib import Path

import torch.distributed as dist


def note_the_process(out, failing_rank=None):
    assert dist.get_rank() != failing_rank, "as planned"
    dist.barrier()
    Path(f"{out}.{dist.get_rank()}").write_text(str(os.getpid()))

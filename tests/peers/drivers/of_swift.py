"""ms-swift's `megatron export`, which runs ModelScope's mcore-bridge."""

import sys

import mamba_kernels
import torch.distributed as dist
from serving import OffTheGpu, serve, with_published_code, without_fla
from swift.megatron import megatron_export_main

# No hub is asked, and Apex's kernel for weight gradients is not needed.
FIXED = {"template": "dummy", "use_hf": True, "check_model": False, "gradient_accumulation_fusion": False}


def export(**flags):
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    with OffTheGpu():
        megatron_export_main([word for name, value in (FIXED | flags).items() for word in (f"--{name}", str(value))])


without_fla()
with_published_code()
if mixer := sys.modules.get("megatron.core.ssm.mamba_mixer"):
    vars(mixer).update(mamba_kernels.STAND_INS)
if __name__ == "__main__":
    serve(export)

"""ms-swift's `megatron export`, which runs ModelScope's mcore-bridge."""

import sys

import mamba_kernels
import torch.distributed as dist
from serving import OffTheGpu, serve, with_published_code, without_fla
from swift.megatron import megatron_export_main
from transformers import Gemma4TextConfig

# No hub is asked, and Apex's kernel for weight gradients is not needed.
FIXED = {"template": "dummy", "use_hf": True, "check_model": False, "gradient_accumulation_fusion": False}


def export(**flags):
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    with OffTheGpu():
        megatron_export_main([word for name, value in (FIXED | flags).items() for word in (f"--{name}", str(value))])


def with_gemma_4s_older_config():
    """It reads the sizes of Gemma 4's layers as transformers had them before `per_layer_config`."""
    Gemma4TextConfig.allow_global_per_layer_attribute_access = property(lambda _: True)
    Gemma4TextConfig.global_head_dim = property(lambda own: own.per_layer_config[-1].head_dim)
    Gemma4TextConfig.num_global_key_value_heads = property(lambda own: own.per_layer_config[-1].num_key_value_heads)


with_gemma_4s_older_config()
without_fla()
with_published_code()
if mixer := sys.modules.get("megatron.core.ssm.mamba_mixer"):
    vars(mixer).update(mamba_kernels.STAND_INS)
if __name__ == "__main__":
    serve(export)

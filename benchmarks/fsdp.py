"""An FSDP2 save of 2.4 GB from two ranks to Hugging Face, against accelerate's `merge_fsdp_weights`."""

import os
import sys
from pathlib import Path

from harness import BRIDGE, benchmark, race, run_once
from zero import torchrun

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 16384}
MERGE = "import sys; from accelerate.utils import merge_fsdp_weights; merge_fsdp_weights(*sys.argv[1:])"


def save(output: str) -> None:
    """Each rank's part: a model that is sharded by the real FSDP2, saved as accelerate does."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.distributed.init_process_group("gloo")
    model, mesh = LlamaForCausalLM(LlamaConfig(**SIZES)), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    dcp.save({"model": model.state_dict()}, checkpoint_id=f"{output}/pytorch_model_fsdp_0")
    if torch.distributed.get_rank() == 0:
        model.config.save_pretrained(output)
    torch.distributed.barrier()
    os._exit(0)  # The mesh keeps gloo's threads alive, and they can abort an interpreter that is shutting down.


def main() -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    with benchmark(__doc__) as (options, scratch, scores):
        source, output = scratch / "fsdp", scratch / "output"
        run_once([*torchrun(), Path(__file__), source])
        theirs = [sys.executable, "-c", MERGE, source / "pytorch_model_fsdp_0"]
        ours = [*BRIDGE, "convert", source, output]
        results = race({"accelerate": [*theirs, output], "mcore-bridge": ours}, [source], output, options.rounds)
        speedup = results["accelerate"].seconds / results["mcore-bridge"].seconds
        scores.add("speed against merge_fsdp_weights", speedup, "x", at_least=3)
        scores.add("peak RSS", results["mcore-bridge"].peak_mib, "MiB", at_most=256)

        run_once([*theirs, scratch / "theirs"])
        run_once(ours)
        (scratch / "theirs/config.json").write_bytes((output / "config.json").read_bytes())
        run_once([*BRIDGE, "verify", scratch / "theirs", output])
        print("  the two outputs are equal, bit for bit")


if __name__ == "__main__":
    save(*sys.argv[1:]) if "LOCAL_RANK" in os.environ else main()

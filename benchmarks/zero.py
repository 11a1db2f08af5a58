"""A ZeRO-3 checkpoint of SmolLM2-135M (1.6 GB, two ranks) to float32, against DeepSpeed's `zero_to_fp32.py`."""

import os
import socket
import sys
from pathlib import Path

from harness import BRIDGE, benchmark, hub_folder, race, run_once

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(model_folder: str, output: str) -> None:
    """Each rank's part: one step with real DeepSpeed, and its save."""
    import deepspeed
    import torch
    from transformers import AutoModelForCausalLM

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Compiling it takes a minute.
    deepspeed.init_distributed("gloo")
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 30_000_000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    ids = torch.arange(4)[None]
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(output)


def torchrun() -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    return [sys.executable, "-m", "torch.distributed.run", *flags.split()]


def main() -> None:
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    with benchmark(__doc__) as (options, scratch, scores):
        model, source, output = hub_folder(MODEL), scratch / "zero", scratch / "output"
        run_once([*torchrun(), Path(__file__), model, source])

        def theirs(output: Path) -> list[str | Path]:
            return [sys.executable, source / "zero_to_fp32.py", source, output, "--safe_serialization"]

        def ours(output: Path) -> list[str | Path]:
            return [*BRIDGE, "convert", source, output, "--model", model, "--torch_dtype", "float32"]

        results = race({"zero_to_fp32": theirs(output), "mcore-bridge": ours(output)}, [source], output, options.rounds)
        speedup = results["zero_to_fp32"].seconds / results["mcore-bridge"].seconds
        scores.add("speed against zero_to_fp32", speedup, "x", at_least=2)
        scores.add("peak RSS", results["mcore-bridge"].peak_mib, "MiB", at_most=256)

        run_once(theirs(scratch / "theirs"))
        run_once(ours(output))
        (scratch / "theirs/config.json").write_bytes((output / "config.json").read_bytes())
        run_once([*BRIDGE, "verify", scratch / "theirs", output])
        print("  the two outputs are equal, bit for bit")


if __name__ == "__main__":
    train(*sys.argv[1:]) if "LOCAL_RANK" in os.environ else main()

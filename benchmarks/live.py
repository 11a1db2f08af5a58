"""The Bridge: loading Granite, exporting thousands of experts on two ranks, and grouped experts."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import GRANITE, benchmark, hub_folder, warm

from mcore_bridge import Bridge, cpu_support

BUCKET = 16 << 20
MANY_EXPERTS = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 12,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_experts": 128,
    "moe_intermediate_size": 64,
    "vocab_size": 1024,
    "dtype": "bfloat16",
}


def memory_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def reset_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mib("VmRSS")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(sides: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    runs = [{name: side() for name, side in sides.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(run[name] for run in runs[1:]) for name in sides}


def load(rounds: int, _: Path) -> dict[str, float]:
    """Both sides fill memory that was never touched."""
    folder, extra = hub_folder(GRANITE), []
    bridge = Bridge.from_pretrained(folder)
    warm(folder)

    def load_weights() -> float:
        (model,) = bridge.build_model(perform_initialization=False)
        before, own = reset_peak(), sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        elapsed = seconds(lambda: bridge.load_weights([model], folder))
        extra.append(memory_mib("VmHWM") - before - own)
        return elapsed

    def read_file() -> float:
        kept = []
        return seconds(lambda: kept.append((folder / "model.safetensors").read_bytes()))

    return in_turns({"read": read_file, "load": load_weights}, rounds) | {"extra_mib": max(extra)}


def gather_each(model: Any) -> Iterator[torch.Tensor]:
    """One all-gather for each expert's weight, which brings that of the other rank's expert too."""
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            yield parameter.detach().clone()
            continue
        for weight in parameter.detach():
            parts = [torch.empty_like(weight) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, weight)
            for part in parts:
                yield from part.chunk(2 if "fc1" in name else 1)


def export(rounds: int, scratch: Path) -> dict[str, float]:
    bridge = Bridge.from_pretrained(scratch, expert_model_parallel_size=2)
    (model,) = bridge.build_model()
    extra, counts = [], []

    def export_weights() -> float:
        before = reset_peak()
        elapsed = seconds(lambda: counts.append(sum(1 for _ in bridge.export_weights([model], bucket_size=BUCKET))))
        extra.append(memory_mib("VmHWM") - before)
        return elapsed

    times = in_turns(
        {"each": lambda: seconds(lambda: sum(1 for _ in gather_each(model))), "export": export_weights}, rounds
    )
    return times | {"extra_mib": max(extra), "tensors": counts[0]}


def experts(rounds: int, scratch: Path) -> dict[str, float]:
    """Forward and backward through one layer's experts, 16 tokens each."""
    bridge = Bridge.from_pretrained(scratch, torch_dtype="float32")
    tokens, counts = torch.randn(128 * 16, 256, requires_grad=True), torch.full((128,), 16)

    def side(grouped: bool) -> Callable[[], float]:
        module = bridge.build_model(moe_grouped_gemm=grouped, num_layers=1)[0].decoder.layers[0].mlp.experts
        return lambda: seconds(lambda: module(tokens, counts, torch.ones(len(tokens)))[0].square().sum().backward())

    sides = {"grouped": side(True), "sequential": side(False)}
    with cpu_support():
        return in_turns(sides, 4 * rounds)


def launch(part: str, ranks: int, rounds: int, scratch: Path, script: str = __file__) -> dict[str, float]:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    command = [sys.executable, *(torchrun if ranks > 1 else ()), script, "--part", part, str(rounds), str(scratch)]
    done = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, timeout=1800)
    if done.returncode:
        raise SystemExit(done.stderr.decode()[-4000:])
    figures = json.loads((scratch / "figures").read_text())
    print(part, {name: round(value, 3) for name, value in figures.items()})
    return figures


def main() -> None:
    with benchmark(__doc__) as (options, scratch, scores):
        (scratch / "config.json").write_text(json.dumps(MANY_EXPERTS))
        loaded = launch("load", 1, options.rounds, scratch)
        scores.add("load_weights, time against reading the file", loaded["load"] / loaded["read"], "x", at_most=1.5)
        scores.add("load_weights, memory above the model's", loaded["extra_mib"], "MiB", at_most=256)
        exported = launch("export", 2, options.rounds, scratch)
        scores.add(
            "export_weights, speed against a gather per tensor", exported["each"] / exported["export"], "x", at_least=2
        )
        scores.add("export_weights, extra memory", exported["extra_mib"] * 2**20 / BUCKET, "buckets", at_most=2)
        ran = launch("experts", 1, options.rounds, scratch)
        scores.add("grouped experts, speed against SequentialMLP", ran["sequential"] / ran["grouped"], "x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        result = {"load": load, "export": export, "experts": experts}[sys.argv[2]](int(sys.argv[3]), Path(sys.argv[4]))
        if dist.get_rank() == 0:
            (Path(sys.argv[4]) / "figures").write_text(json.dumps(result))
        dist.destroy_process_group()
    else:
        main()

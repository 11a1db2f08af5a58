"""The bytes that `export_changes` moves when 3% of the values have changed, against a whole export."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import benchmark
from live import in_turns, launch, seconds

from mcore_bridge import Bridge
from mcore_bridge.modeling.ranks import world

SHARE = 0.03
MODEL = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_experts": 32,
    "moe_intermediate_size": 384,
    "vocab_size": 16384,
    "dtype": "bfloat16",
}
SIZES = {"TP2": {"tensor_model_parallel_size": 2}, "PP2": {"pipeline_model_parallel_size": 2}}


def written() -> int:
    return next(int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines() if "wchar" in line)


def moved(export: Callable[[], Iterable[tuple[Any, ...]]]) -> tuple[int, int]:
    """The bytes that all ranks send, and those that this rank's caller gets."""
    before = written()
    got = sum(part.nbytes for item in export() for part in item if isinstance(part, torch.Tensor))
    dist.barrier()
    return sum(world().gather(written() - before)), got


def measure(sizes: dict[str, int], rounds: int, scratch: Path) -> dict[str, float]:
    bridge, generator = Bridge.from_pretrained(scratch, **sizes), torch.Generator().manual_seed(0)
    models = bridge.build_model()

    def step() -> None:
        for parameter in models[0].parameters():
            parameter.data.view(torch.int16).bitwise_xor_(torch.rand(parameter.shape, generator=generator) < SHARE)
        dist.barrier()

    def timed(export: Callable[[Any], Iterable[Any]]) -> float:
        step()
        return seconds(lambda: sum(1 for _ in export(models)))

    moved(lambda: bridge.export_changes(models))
    step()
    changes, whole = moved(lambda: bridge.export_changes(models)), moved(lambda: bridge.export_weights(models))
    times = in_turns(
        {
            "changes": lambda: timed(bridge.export_changes),
            "whole": lambda: seconds(lambda: moved(lambda: bridge.export_weights(models))),
        },
        rounds,
    )
    return times | {"crossed": changes[0] / whole[0], "got": changes[1] / whole[1], "sent": whole[0], "size": whole[1]}


def main() -> None:
    with benchmark(__doc__) as (options, scratch, scores):
        (scratch / "config.json").write_text(json.dumps(MODEL))
        for name in SIZES:
            found = launch(name, 2, options.rounds, scratch, __file__)
            scores.add(f"{name}, bytes between ranks", 100 * found["crossed"], "%", at_most=10)
            scores.add(f"{name}, bytes to the caller", 100 * found["got"], "%", at_most=10)
            scores.add(f"{name}, time", found["changes"] / found["whole"], "x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        result = measure(SIZES[sys.argv[2]], int(sys.argv[3]), Path(sys.argv[4]))
        if dist.get_rank() == 0:
            (Path(sys.argv[4]) / "figures").write_text(json.dumps(result))
        dist.destroy_process_group()
    else:
        main()

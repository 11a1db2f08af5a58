"""Time and memory as models grow, on synthetic checkpoints. Needs 28 GB of disk.

SCALE_PARTS=planning,ranks,cast,tensor,size chooses some of the parts.
"""

import os
import shutil
from pathlib import Path

from harness import BRIDGE, Measure, Scores, benchmark, copy_command, planning_command, race, run_once
from synthetic import save_huggingface, save_megatron

# 0.13 GB a layer, and little else.
DENSE = {
    "model_type": "qwen3",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 112,
    "num_hidden_layers": 10,
    "vocab_size": 1024,
    "tie_word_embeddings": False,
}
ONE_HUGE_TENSOR = DENSE | {"num_hidden_layers": 1, "vocab_size": 1_100_000, "tie_word_embeddings": True}
DEEPSEEK_V3 = DENSE | {
    "model_type": "qwen3_moe",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "head_dim": 128,
    "num_hidden_layers": 58,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "vocab_size": 129280,
}


def planning(scratch: Path, rounds: int, scores: Scores) -> None:
    sources = {
        "to_mcore": save_huggingface(scratch / "hf", DEEPSEEK_V3, sparse=True),
        "to_hf": save_megatron(scratch / "mcore", DEEPSEEK_V3, ranks=1024, sparse=True),
    }
    commands = {name: planning_command(source) for name, source in sources.items()}
    for name, measure in race(commands, [], scratch / "output", rounds).items():
        scores.add(f"planning 1.3 TB {name}, time", measure.seconds, "s", at_most=3)
        scores.add(f"planning 1.3 TB {name}, peak RSS", measure.peak_mib, "MiB", at_most=1024)


def ranks(scratch: Path, rounds: int, scores: Scores) -> None:
    config, output = DENSE | {"num_hidden_layers": 30}, scratch / "output"
    savers = {"1 rank": (1, 1), "8 ranks, TP=8": (8, 8), "1,024 ranks, TP=8": (1024, 8)}
    sources = {name: save_megatron(scratch / str(n), config, ranks=n, tp=tp) for name, (n, tp) in savers.items()}
    commands = {name: [*BRIDGE, "convert", source, output] for name, source in sources.items()}
    one, few, many = race(commands, list(sources.values()), output, rounds).values()
    scores.add("1,024 ranks against 8, time", many.seconds / few.seconds, "x", at_most=1.1)
    scores.add("1,024 ranks against 1, time", many.seconds / one.seconds, "x")


def cast(scratch: Path, rounds: int, scores: Scores) -> None:
    output = scratch / "output"
    sources = {"bf16": save_huggingface(scratch / "bf16", DENSE), "fp32": scratch / "fp32", "fp16": scratch / "fp16"}
    for dtype in ("fp32", "fp16"):
        run_once([*BRIDGE, "convert", sources["bf16"], sources[dtype], "--to_hf", "--torch_dtype", dtype])
    for larger, pairs in (
        ("bf16", [("bf16", "fp16"), ("fp16", "bf16")]),
        ("fp32", [("bf16", "fp32"), ("fp16", "fp32"), ("fp32", "bf16"), ("fp32", "fp16")]),
    ):
        casts = {
            f"{old} to {new}": [*BRIDGE, "convert", sources[old], output, "--torch_dtype", new] for old, new in pairs
        }
        results = race({"cp": copy_command(sources[larger], output), **casts}, list(sources.values()), output, rounds)
        for name in casts:
            scores.add(f"{name}, time against cp", results[name].seconds / results["cp"].seconds, "x", at_most=2)
            scores.add(f"{name}, peak RSS", results[name].peak_mib, "MiB", at_most=512)


def tensor(scratch: Path, rounds: int, scores: Scores) -> None:
    small = _both_ways(scratch, DENSE, "1.3 GB", rounds)
    for name, (ours, copy) in _both_ways(scratch, ONE_HUGE_TENSOR, "a tensor of 4.2 GiB", rounds).items():
        scores.add(
            f"one huge tensor, {name}, memory against 1.3 GB", ours.peak_mib / small[name][0].peak_mib, "x", at_most=1.1
        )
        if copy:
            scores.add(f"one huge tensor, {name}, time against cp", ours.seconds / copy.seconds, "x", at_most=1.15)


def size(scratch: Path, rounds: int, scores: Scores) -> None:
    small = _both_ways(scratch, DENSE, "1.3 GB", rounds)
    for name, (ours, copy) in _both_ways(scratch, DENSE | {"num_hidden_layers": 100}, "13 GB", rounds).items():
        scores.add(f"13 GB, {name}, memory against 1.3 GB", ours.peak_mib / small[name][0].peak_mib, "x", at_most=1.1)
        if copy:
            scores.add(f"13 GB, {name}, time against 1.3 GB", ours.seconds / small[name][0].seconds, "x", at_most=11)
            scores.add(f"13 GB, {name}, time against cp", ours.seconds / copy.seconds, "x", at_most=1.15)


def _both_ways(scratch: Path, config: dict, label: str, rounds: int) -> dict[str, tuple[Measure, Measure | None]]:
    """Our measure and cp's for each direction, and ours for `verify`. At most two copies exist at a time."""
    original, mcore, output = save_huggingface(scratch / "hf", config), scratch / "mcore", scratch / "output"

    def against_copy(source: Path, direction: str) -> tuple[Measure, Measure]:
        print(f"{label}, {direction}")
        commands = {"mcore-bridge": [*BRIDGE, "convert", source, output], "cp": copy_command(source, output)}
        ours, copy = race(commands, [source], output, rounds).values()
        return ours, copy

    results: dict[str, tuple[Measure, Measure | None]] = {"to_mcore": against_copy(original, "to_mcore")}
    run_once([*BRIDGE, "convert", original, mcore])
    results["verify"] = run_once([*BRIDGE, "verify", original, mcore]), None
    print(f"  {'verify, once':<34}{results['verify'][0]}")
    shutil.rmtree(original)
    results["to_hf"] = against_copy(mcore, "to_hf")
    shutil.rmtree(mcore)
    return results


def main() -> None:
    parts = {part.__name__: part for part in (planning, ranks, cast, tensor, size)}
    with benchmark(__doc__, rounds=3) as (options, scratch, scores):
        for name in os.environ.get("SCALE_PARTS", ",".join(parts)).split(","):
            print(name)
            (scratch / name).mkdir()
            parts[name](scratch / name, options.rounds, scores)
            shutil.rmtree(scratch / name)
            print(f"  load average: {os.getloadavg()[0]:.1f}", flush=True)


if __name__ == "__main__":
    main()

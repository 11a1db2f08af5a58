"""Conversions with `--optimizer_state`, against `cp` of what they write and against `ds_to_universal`.

STATE_PARTS=zero,buckets,planning chooses some of the parts.
"""

import os
import shutil
import sys
from pathlib import Path

import zero
from harness import BRIDGE, HERE, Command, Scores, benchmark, copy_command, hub_folder, planning_command, race, run_once
from scale import DEEPSEEK_V3
from synthetic import save_with_state

STATE = "--optimizer_state"
TO_UNIVERSAL = (sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state")


def train_in_megatron(model_folder: str, output: str) -> None:
    """Each rank's part: one step with Megatron's distributed optimizer, saved in its buckets."""
    sys.path.append(str(HERE.parent))
    from mcore_bridge import cpu_support
    from tests.workers.carrying import Megatron

    with cpu_support():
        run = Megatron(model_folder, {}, dtype="bfloat16")
        run.steps(0, 1)
        run.save_as_megatron_lm(output)


def against_copy(label: str, source: Path, flags: Command, rounds: int, scores: Scores, **others: Command) -> None:
    written, output = source.with_name("written"), source.with_name("output")
    ours = [*BRIDGE, "convert", source, "--model", hub_folder(zero.MODEL), STATE, *flags, "--output_dir"]
    run_once([*ours, written])
    commands = {label: [*ours, output], "cp": copy_command(written, output), **others}
    results = race(commands, [source, written], output, rounds)
    scores.add(f"{label}, time against cp", results[label].seconds / results["cp"].seconds, "x", at_most=1.5)
    scores.add(f"{label}, peak RSS", results[label].peak_mib, "MiB", at_most=256)
    for name in others:
        scores.add(f"{label}, speed against {name}", results[name].seconds / results[label].seconds, "x", at_least=3)
    shutil.rmtree(written)


def from_zero(scratch: Path, rounds: int, scores: Scores) -> None:
    source = scratch / "zero"
    run_once([*zero.torchrun(), zero.__file__, hub_folder(zero.MODEL), source])
    against_copy("ZeRO-3 to_mcore", source, ["--to_mcore"], rounds, scores)
    against_copy("ZeRO-3 to_hf", source, ["--to_hf"], rounds, scores)
    theirs = [*TO_UNIVERSAL, "--input_folder", source / "global_step1", "--output_folder", scratch / "output/step"]
    against_copy("ZeRO-3 to_deepspeed", source, ["--to_deepspeed"], rounds, scores, ds_to_universal=theirs)


def from_buckets(scratch: Path, rounds: int, scores: Scores) -> None:
    source = scratch / "megatron"
    run_once([*zero.torchrun(), Path(__file__), hub_folder(zero.MODEL), source])
    for direction in ("to_mcore", "to_hf"):
        against_copy(f"Megatron's buckets {direction}", source, [f"--{direction}"], rounds, scores)


def planning(scratch: Path, rounds: int, scores: Scores) -> None:
    sources = dict(zip(("to_mcore", "to_hf"), save_with_state(scratch, DEEPSEEK_V3), strict=True))
    output = scratch / "output"
    commands = {name: planning_command(source, optimizer_state=True) for name, source in sources.items()}
    for name, measure in race(commands, [], output, rounds).items():
        scores.add(f"planning 9.4 TB {name}, time", measure.seconds, "s", at_most=30)
        scores.add(f"planning 9.4 TB {name}, peak RSS", measure.peak_mib, "MiB", at_most=1024)


def main() -> None:
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    parts = {"zero": from_zero, "buckets": from_buckets, "planning": planning}
    with benchmark(__doc__, rounds=3) as (options, scratch, scores):
        for name in os.environ.get("STATE_PARTS", ",".join(parts)).split(","):
            (scratch / name).mkdir()
            parts[name](scratch / name, options.rounds, scores)
            shutil.rmtree(scratch / name)


if __name__ == "__main__":
    train_in_megatron(*sys.argv[1:]) if "LOCAL_RANK" in os.environ else main()

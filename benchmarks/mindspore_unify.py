"""`unify` against MindSpore's `unified_safetensors`, on a Mixtral of 537 MB at TP2 x PP2."""

import os
import shutil

from harness import BRIDGE, HERE, benchmark, copy_command, installed, race, run_once


def main() -> None:
    with benchmark(__doc__) as (options, scratch, scores):
        python = os.environ.get("MINDSPORE_PYTHON") or installed("environment", "mindspore") + "/bin/python"
        mindspore = [python, HERE / "mindspore_side.py"]
        run, output, reference = scratch / "run", scratch / "output", scratch / "reference"
        flags = ["--mindspore_ckpt_dir", run / "checkpoint", "--src_strategy_dirs", run / "strategy"]
        commands = {
            "cp": copy_command(run, output),
            "mcore-bridge unify": [*BRIDGE, "unify", *flags, "--output_dir", output],
            "unified_safetensors": [*mindspore, "unify", run, output],
        }
        run_once([*mindspore, "make", run])
        # The race counts only if both write the same tensors.
        run_once([*mindspore, "unify", run, reference])
        run_once(commands["mcore-bridge unify"])
        run_once([*BRIDGE, "verify", reference, output / "1_1_ckpt_convert"])
        for folder in (reference, output):
            shutil.rmtree(folder)
        print(f"unify, {sum(file.stat().st_size for file in run.rglob('*.safetensors')) / 1e6:.0f} MB")
        results = race(commands, [run], output, options.rounds)
        ours, theirs = results["mcore-bridge unify"], results["unified_safetensors"]
        scores.add("unify, speed against unified_safetensors", theirs.seconds / ours.seconds, "x", at_least=2)
        scores.add("unify, peak RSS", ours.peak_mib, "MiB", at_most=256)


if __name__ == "__main__":
    main()

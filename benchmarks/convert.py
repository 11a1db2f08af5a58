"""Both directions on Granite (2.67 GB), against `cp` and against building the model."""

import sys

from harness import BRIDGE, GRANITE, HERE, benchmark, copy_command, direct_copy_command, hub_folder, race, run_once


def main() -> None:
    with benchmark(__doc__) as (options, scratch, scores):
        original, mcore, output = hub_folder(GRANITE), scratch / "mcore", scratch / "output"
        run_once([*BRIDGE, "convert", original, mcore, "--transformer_impl", "local"])
        for direction, source in (("to_mcore", original), ("to_hf", mcore)):
            print(direction)
            quick = {"cp": copy_command(source, output), "dd": direct_copy_command(source, output)}
            quick["mcore-bridge"] = [*BRIDGE, "convert", source, output]
            results = race(quick, [source], output, options.rounds)
            slow = {"conventional": [sys.executable, HERE / "conventional.py", direction, source, output]}
            results |= race(slow, [source], output, max(options.rounds // 3, 1))
            ours = results["mcore-bridge"]
            copy = min(results[name].seconds for name in ("cp", "dd"))
            scores.add(f"{direction}, time against the faster of cp and dd", ours.seconds / copy, "x", at_most=1.1)
            speedup = results["conventional"].seconds / ours.seconds
            scores.add(f"{direction}, speed against the conventional route", speedup, "x", at_least=4)
            scores.add(f"{direction}, peak RSS", ours.peak_mib, "MiB", at_most=256)


if __name__ == "__main__":
    main()

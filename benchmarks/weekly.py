"""`verify`, `diff`, `average` and FP8 on Granite (2.67 GB), each against the plain tool that moves as many bytes."""

import sys

from harness import BRIDGE, GRANITE, benchmark, chill, copy_command, hub_folder, largest_file, race, run_once, warm
from scale import DENSE
from synthetic import save_huggingface

# Every second value moves, so that no block is spared its arithmetic.
_TUNE = """
import sys, numpy as np
values = np.memmap(sys.argv[1], np.uint16, "r+")
values[4 + int(values[:4].view(np.uint64)[0]) // 2 :: 2] ^= int(sys.argv[2])
"""


def main() -> None:
    with benchmark(__doc__, rounds=3) as (options, scratch, scores):
        original, output, rounds = hub_folder(GRANITE), scratch / "output", options.rounds
        mcore, a, b, c = (scratch / name for name in ("mcore", "a", "b", "c"))
        run_once([*BRIDGE, "convert", original, mcore])
        for folder in (a, b, c):
            run_once(copy_command(original, folder))

        commands = {"cmp": ["cmp", largest_file(a), largest_file(b)], "verify": [*BRIDGE, "verify", a, mcore]}
        plain, ours = race(commands, [a, b, mcore], output, rounds).values()
        scores.add("verify, time against cmp", ours.seconds / plain.seconds, "x", at_most=1.25)

        for bits, folder in enumerate((b, c), 1):
            run_once([sys.executable, "-c", _TUNE, largest_file(folder), str(bits)])
        for name, sources, flags in (("diff", [a, b], []), ("average", [a, b, c], ["--output_dir", output])):
            reading = ["sh", "-c", 'cat "$@" > /dev/null', "-", *map(largest_file, sources)]
            commands = {"cat": reading, name: [*BRIDGE, name, *sources, *flags]}
            for place, prepare in (("the disk", chill), ("the page cache", warm)):
                plain, ours = race(commands, sources, output, rounds, prepare).values()
                scores.add(f"{name} from {place}, time against cat", ours.seconds / plain.seconds, "x", at_most=2)
            scores.add(f"{name}, peak RSS", ours.peak_mib, "MiB", at_most=256)

        dense = scratch / "dense"  # Granite's experts are stacked, and stay as they are in FP8.
        save_huggingface(dense, DENSE | {"num_hidden_layers": 20})
        commands = {"cp": copy_command(dense, output)}
        commands["fp8"] = [*BRIDGE, "convert", dense, output, "--to_hf", "--quant_method", "fp8"]
        plain, ours = race(commands, [dense], output, rounds).values()
        scores.add("FP8, time against cp", ours.seconds / plain.seconds, "x", at_most=2)
        scores.add("FP8, peak RSS", ours.peak_mib, "MiB", at_most=256)


if __name__ == "__main__":
    main()

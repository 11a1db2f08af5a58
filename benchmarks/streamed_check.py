"""The logits check on Granite against transformers alone on as many tokens."""

import sys

from harness import BRIDGE, GRANITE, benchmark, hub_folder, race, run_once

_TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM
from mcore_bridge.verify.prompt import make_tokens
from pathlib import Path
tokens, _ = make_tokens(Path(sys.argv[1]), 1 << 30, 1 << 30, None)
with torch.no_grad():
    AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)(torch.tensor([tokens]))
"""


def main() -> None:
    with benchmark(__doc__, rounds=3) as (options, scratch, scores):
        original, mcore = hub_folder(GRANITE), scratch / "mcore"
        run_once([*BRIDGE, "convert", original, mcore])
        commands = {
            "transformers": [sys.executable, "-c", _TRANSFORMERS, original],
            "mcore-bridge": [*BRIDGE, "verify", original, mcore, "--logits"],
        }
        alone, check = race(commands, [original, mcore], scratch / "output", options.rounds).values()
        scores.add("check, time against transformers alone", check.seconds / alone.seconds, "x", at_most=1.25)
        scores.add("check, peak RSS", check.peak_mib, "MiB", at_most=2560)
        scores.add("transformers alone, peak RSS", alone.peak_mib, "MiB")


if __name__ == "__main__":
    main()

"""Merging an adapter on Granite's attention, against `cp` and against peft."""

import sys
from pathlib import Path

from harness import BRIDGE, GRANITE, benchmark, copy_command, hub_folder, race, run_once


def make_adapter(base: Path, folder: Path) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(
        r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], init_lora_weights=False
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)


def merge_with_peft(base: Path, adapter: Path, output: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).merge_and_unload().save_pretrained(
        output
    )


def main() -> None:
    with benchmark(__doc__) as (options, scratch, scores):
        base, adapter, output = hub_folder(GRANITE), scratch / "adapter", scratch / "output"
        run_once([sys.executable, __file__, "make_adapter", base, adapter])
        ours = [*BRIDGE, "convert", base, output, "--to_hf", "--adapters", adapter]
        results = race({"cp": copy_command(base, output), "mcore-bridge": ours}, [base], output, options.rounds)
        theirs = [sys.executable, __file__, "merge_with_peft", base, adapter, output]
        results |= race({"peft": theirs}, [base], output, max(options.rounds // 3, 1))
        merge = results["mcore-bridge"]
        scores.add("merge, time against cp", merge.seconds / results["cp"].seconds, "x", at_most=1.5)
        scores.add("merge, speed against peft", results["peft"].seconds / merge.seconds, "x", at_least=2)
        scores.add("merge, peak RSS", merge.peak_mib, "MiB", at_most=512)


if __name__ == "__main__":
    steps = {step.__name__: step for step in (make_adapter, merge_with_peft)}
    if sys.argv[1:] and sys.argv[1] in steps:
        steps[sys.argv[1]](*map(Path, sys.argv[2:]))
    else:
        main()

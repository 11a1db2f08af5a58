"""Block-wise FP8 to bf16, against `cp` of the 2.3 GB that it writes."""

import json
from pathlib import Path

import torch
from harness import BRIDGE, benchmark, copy_command, race, run_once
from safetensors.torch import save_file

from mcore_bridge.checkpoints.checkpoint import Description

CONFIG = {
    "model_type": "qwen3",
    "num_hidden_layers": 6,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
    "vocab_size": 1024,
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def make_model(folder: Path) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shapes = {
        link.far.name: link.far.shape for rule in Description.of_folder(folder).model.rules for link in rule.links
    }
    tensors = {}
    for name, shape in shapes.items():
        if "_proj" in name:
            tensors[name] = torch.randint(127, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.rand([size // 128 for size in shape]) / 448
        else:
            tensors[name] = torch.randn(shape, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    with benchmark(__doc__) as (options, scratch, scores):
        source, plain, output = scratch / "fp8", scratch / "bf16", scratch / "output"
        make_model(source)
        run_once([*BRIDGE, "convert", source, plain, "--to_hf"])
        commands = {"cp": copy_command(plain, output), "mcore-bridge": [*BRIDGE, "convert", source, output]}
        results = race(commands, [source, plain], output, options.rounds)
        ours = results["mcore-bridge"]
        scores.add("FP8 to bf16, time against cp", ours.seconds / results["cp"].seconds, "x", at_most=2.5)
        scores.add("FP8 to bf16, peak RSS", ours.peak_mib, "MiB", at_most=512)


if __name__ == "__main__":
    main()

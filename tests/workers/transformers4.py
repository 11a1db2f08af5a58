"""Run by the interpreter that has transformers 4: saves the logits of each model in a folder, or its error."""

import sys
from pathlib import Path

import torch
import transformers

assert transformers.__version__.startswith("4.57")
root = Path(sys.argv[1])
tokens = torch.load(root / "tokens.pt")
for folder in filter(Path.is_dir, root.iterdir()):
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
        model, info = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        mtp = tuple(f"model.layers.{n}." for n in range(4, 6))  # transformers has no such layers.
        info["unexpected_keys"] = [key for key in info["unexpected_keys"] if not key.startswith(mtp)]
        assert not any(info.values()), info
        with torch.no_grad():
            result = model.eval()(tokens).logits
    except Exception as error:
        result = repr(error)
    torch.save(result, root / f"{folder.name}.pt")

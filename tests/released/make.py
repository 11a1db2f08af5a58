"""Writes a release's folder beside this file: tiny outputs and its public names, which later releases must keep.

Run `python -m tests.released.make` once, at the release. Outputs record their paths, so they are made in /models,
which must not exist and is removed afterwards.
"""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mcore_bridge import ExportArguments, __version__, export
from tests.support.adapters import save_adapter, with_adapter
from tests.support.models import load_model, read_tensors, save_tiny

HERE, WORK = Path(__file__).parent, Path("/models")
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 12, "vocab_size": 37}
FEW_EXPERTS = {"num_experts": 11, "moe_intermediate_size": 4, "mlp_only_layers": [0]}
SMALL_DELTA_NET = {"linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
TOKENS = torch.randint(37, (1, 12), generator=torch.Generator().manual_seed(1))


def convert(output, **options):
    return export(ExportArguments(output_dir=WORK / output, **options)).output_dir


def record(name, model, **more):
    """What transformers computes for the original."""
    with torch.no_grad():
        save_file({"tokens": TOKENS, "logits": model(TOKENS).logits, **more}, WORK / name / "expected.safetensors")


def there_and_back(name, original, **options):
    megatron = convert(f"{name}/megatron", model=original, **options)
    convert(f"{name}/huggingface", mcore_model=megatron, max_shard_size="4kB" if name == "dense" else "5GB")
    record(name, load_model(original))


def make_outputs(originals):
    dense = save_tiny(originals / "dense", "qwen2", **SMALL)
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(dense)
    there_and_back("dense", dense)
    there_and_back("moe", save_tiny(originals / "moe", "qwen3_moe", **SMALL | FEW_EXPERTS), transformer_impl="local")
    hybrid = save_tiny(originals / "hybrid", "qwen3_5_text", **SMALL | SMALL_DELTA_NET)
    there_and_back("hybrid", hybrid)
    there_and_back("hybrid_swift", hybrid, dialect="swift")

    projector = {"projector.weight": torch.randn(3, 5, generator=torch.Generator().manual_seed(2))}
    torch.save(
        {f"llm.{name}": tensor for name, tensor in read_tensors(dense).items()} | projector, originals / "run.pt"
    )
    apart = convert("outside_model/huggingface", checkpoint=originals / "run.pt", model=dense, to_hf=True)
    convert("outside_model/megatron", model=apart)
    record("outside_model", load_model(dense), **projector)

    targets = {"target_modules": ["q_proj", "v_proj", "gate_proj", "up_proj"], "r": 2, "lora_alpha": 3}
    peft = save_adapter(originals / "adapter", dense, **targets)
    megatron = convert("adapter/megatron", adapters=[peft], tensor_model_parallel_size=2)  # That orders its rows.
    convert("adapter/peft", mcore_adapter=megatron, to_hf=True, merge_lora=False)
    record("adapter", with_adapter(dense, peft))


if __name__ == "__main__":
    WORK.mkdir()
    try:
        make_outputs(WORK / "originals")
        shutil.copytree(WORK, HERE / __version__, ignore=shutil.ignore_patterns("originals"))
        shutil.copy(HERE.parent / "public_surface.txt", HERE / __version__)
    finally:
        shutil.rmtree(WORK)

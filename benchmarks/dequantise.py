"""Each kind of quantised release to bf16, against `cp` of the 2.3 GB that it writes."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import BRIDGE, benchmark, copy_command, race, run_once
from safetensors.torch import save_file

from mcore_bridge.checkpoints.checkpoint import Description

ATTENTION = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 1024, "dtype": "bfloat16"}
DENSE = ATTENTION | {"model_type": "qwen3", "num_hidden_layers": 6, "hidden_size": 4096, "intermediate_size": 12288}
GPT_OSS = ATTENTION | {"model_type": "gpt_oss", "num_hidden_layers": 3, "hidden_size": 2880, "intermediate_size": 2880}
GPT_OSS |= {"num_local_experts": 15}


class Kind(NamedTuple):
    scheme: dict[str, Any]
    parts: Callable[..., dict[str, torch.Tensor]]  # from a matrix's shape, by what they add to its module's name
    config: dict[str, Any] = DENSE


def codes(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    values = torch.randint(256, shape, dtype=torch.uint8)
    return (values & 0xF7 if dtype == torch.float8_e4m3fn else values).view(dtype)  # without NaN


def scales(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Spread over a few powers of two, as a trained matrix's are."""
    values = (0.6 * torch.randn(shape)).exp()
    if dtype == torch.uint8:
        return (values.log2() + 120).to(dtype)
    return (values * (30 if dtype == torch.float8_e4m3fn else 0.003)).clamp(max=448).to(dtype)


def fp8(rows: int, columns: int, *grid: int) -> dict[str, torch.Tensor]:
    return {".weight": codes(rows, columns, dtype=torch.float8_e4m3fn), ".weight_scale_inv": scales(*grid)}


def integers(bits: int, group: int, dtype: torch.dtype = torch.bfloat16, **more: Any) -> Kind:
    def parts(rows: int, columns: int) -> dict[str, torch.Tensor]:
        groups = columns // group if group > 0 else 1
        found = {".weight_scale": scales(rows, groups, dtype=dtype), ".weight_shape": torch.tensor([rows, columns])}
        if not more.get("symmetric", True):
            found[".weight_zero_point"] = codes(rows * bits // 32, 4 * groups, dtype=torch.int32)
        if more.get("actorder"):
            found[".weight_g_idx"] = (torch.randperm(columns) // group).int()
        return found | {".weight_packed": codes(rows, columns * bits // 8, dtype=torch.int32)}

    weights = {"num_bits": bits, "group_size": group, **more}
    return Kind({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}, parts)


KINDS = {
    "FP8 in blocks": Kind(
        {"quant_method": "fp8", "weight_block_size": [128, 128]}, lambda r, c: fp8(r, c, r // 128, c // 128)
    ),
    "FP8 per tensor": Kind({"quant_method": "fp8"}, fp8),
    "FP8 per channel": Kind({"quant_method": "fp8"}, lambda r, c: fp8(r, c, r, 1)),
    "INT4 in groups of 32": integers(4, 32),
    "INT4 with zero points and g_idx": integers(4, 128, symmetric=False, actorder="group"),
    "INT4 with float16 scales": integers(4, 128, torch.float16),
    "INT8 per channel": integers(8, -1),
    "MXFP4 of DeepSeek-V4": Kind(
        {"quant_method": "fp8"},
        lambda r, c: {".weight": codes(r, c // 2, dtype=torch.int8), ".scale": scales(r, c // 32, dtype=torch.uint8)},
    ),
    "MXFP4 of gpt-oss": Kind(
        {"quant_method": "mxfp4"},
        lambda e, c, r: {"_blocks": codes(e, r, c // 32, 16), "_scales": scales(e, r, c // 32, dtype=torch.uint8)},
        GPT_OSS,
    ),
    "NVFP4": Kind(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda r, c: {
            ".weight": codes(r, c // 2),
            ".weight_scale": scales(r, c // 16, dtype=torch.float8_e4m3fn),
            ".weight_scale_2": scales(),
        },
    ),
}


def make_model(folder: Path, kind: Kind) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(kind.config | {"quantization_config": kind.scheme}))
    shapes = {
        link.far.name: link.far.shape for rule in Description.of_folder(folder).model.rules for link in rule.links
    }
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("_proj" if kind.config is GPT_OSS else "_proj.weight"):
            tensors |= {name.removesuffix(".weight") + end: part for end, part in kind.parts(*shape).items()}
        else:
            tensors[name] = torch.randn(shape, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    with benchmark(__doc__, rounds=3) as (options, scratch, scores):
        source, plain, output = scratch / "coded", scratch / "bf16", scratch / "output"
        for name, kind in KINDS.items():
            make_model(source, kind)
            run_once([*BRIDGE, "convert", source, plain, "--to_hf"])
            commands = {"cp": copy_command(plain, output), "mcore-bridge": [*BRIDGE, "convert", source, output]}
            results = race(commands, [source, plain], output, options.rounds)
            ours = results["mcore-bridge"]
            scores.add(f"{name} to bf16, time against cp", ours.seconds / results["cp"].seconds, "x", at_most=2.5)
            scores.add(f"{name} to bf16, peak RSS", ours.peak_mib, "MiB", at_most=256)
            shutil.rmtree(source)
            shutil.rmtree(plain)


if __name__ == "__main__":
    main()

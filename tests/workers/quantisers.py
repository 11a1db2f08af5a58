"""Runs where compressed-tensors and ModelOpt are installed: `quantisers.py ROOT`.

Each library quantises ROOT/plain in each of its schemes, to ROOT/NAME, and its own dequantisation of those files goes
to ROOT/NAME.pt. Then they read what we wrote.
"""

import json
import sys
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig


def integers(bits, strategy, **more):
    return {"type": "int", "num_bits": bits, "strategy": strategy, **more}


def floats(bits, strategy, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy, **more}


PACKED, BY_POWERS = "pack-quantized", {"group_size": 32, "scale_dtype": torch.uint8}
INT4 = integers(4, "group", group_size=32)
NVFP4 = floats(4, "tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)
# The format, and the weights' settings for each target.
COMPRESSED = {
    "int4": (PACKED, {"Linear": INT4}),
    "int4-float16": (PACKED, {"Linear": INT4}),
    "int4-asymmetric": (PACKED, {"Linear": INT4 | {"symmetric": False}}),
    "int4-actorder": (PACKED, {"Linear": INT4 | {"symmetric": False, "actorder": "group"}}),
    "int4-channel": (PACKED, {"Linear": integers(4, "channel", symmetric=False)}),
    "int4-tensor": (PACKED, {"Linear": integers(4, "tensor", symmetric=False)}),
    "int8-packed": (PACKED, {"Linear": integers(8, "group", group_size=16, symmetric=False)}),
    "int8-channel": ("int-quantized", {"Linear": integers(8, "channel")}),
    "int8-asymmetric": ("int-quantized", {"Linear": integers(8, "group", group_size=32, symmetric=False)}),
    "fp8-tensor": ("float-quantized", {"Linear": floats(8, "tensor")}),
    "fp8-channel": ("float-quantized", {"Linear": floats(8, "channel")}),
    "fp8-block": ("float-quantized", {"Linear": floats(8, "block", block_structure=[16, 32])}),
    "nvfp4": ("nvfp4-pack-quantized", {"Linear": NVFP4}),
    "mxfp4": ("mxfp4-pack-quantized", {"Linear": floats(4, "group", **BY_POWERS)}),
    "mxfp8": ("mxfp8-quantized", {"Linear": floats(8, "group", **BY_POWERS)}),
    "mixed": (None, {"Linear": INT4, "re:.*mlp.*": NVFP4, "model.layers.0.mlp.up_proj": integers(8, "channel")}),
}
MODELOPT = {
    "FP8": "FP8_DEFAULT_CFG",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "FP8_PB_WO": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "W8A16": "INT8_WEIGHT_ONLY_CFG",
    "NVFP4": "NVFP4_DEFAULT_CFG",
    "MXFP4": "MXFP4_DEFAULT_CFG",
    "MXFP8": "MXFP8_DEFAULT_CFG",
    "MIXED_PRECISION": "NVFP4_DEFAULT_CFG",
}


def calibrate(module):
    """What an observer of llm-compressor does: the range of each block gives its scale."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight, grid = module.quantization_scheme.weights, module.weight.data, module.weight_scale.shape
    if hasattr(module, "weight_g_idx"):
        module.weight_g_idx.data = (torch.randperm(weight.shape[1]) // args.group_size).int()
        weight = weight[:, module.weight_g_idx.argsort()]
    rows, columns = grid if len(grid) == 2 else (1, 1)
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    if (overall := getattr(module, "weight_global_scale", None)) is not None:
        overall.data = generate_gparam(weight.min(), weight.max())
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    module.weight_scale.data.copy_(scales.reshape(grid))
    module.weight_zero_point.data.copy_(zero_points.reshape(grid))


def by_compressed_tensors(model, folder, format_, targets):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, initialize_qparams

    static = floats(8, "tensor") if folder.name == "fp8-tensor" else None
    groups = {
        f"group_{number}": {"targets": [target], "weights": weights, "input_activations": static}
        for number, (target, weights) in enumerate(targets.items())
    }
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], kv_cache_scheme=static)
    apply_quantization_config(model, config, show_progress=False)
    for base in "kv" if static else "":  # The library does not know transformers' newest attention for one.
        initialize_qparams(model.model.layers[0].self_attn, base, config.kv_cache_scheme, (1, 1), model.dtype, False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model, format_)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: tensor.data for name, tensor in model.named_parameters() if name.endswith(".weight")}


def by_modelopt(model, folder, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = deepcopy(getattr(mtq, preset))
    if folder.name in ("FP8", "NVFP4"):
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    if folder.name == "MIXED_PRECISION":
        config["quant_cfg"].append({"quantizer_name": "*self_attn*_proj*_quantizer", "cfg": {"num_bits": (4, 3)}})
        config["quant_cfg"].append({"quantizer_name": "*output_quantizer", "enable": False})
    mtq.quantize(model, config, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    assert settings["quant_algo"] == folder.name, settings
    stored = load_file(folder / "model.safetensors")
    return {name: restored(stored, name, settings) for name in stored if name.endswith(".weight")}


def restored(stored, name, settings):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    codes, scale, dtype = stored[name], stored.get(f"{name}_scale"), torch.bfloat16
    if scale is None:
        return codes
    algorithm = settings.get("quantized_layers", {}).get(name.removesuffix(".weight"), settings)["quant_algo"]
    if algorithm in ("FP8", "W8A16"):
        return from_quantized_weight(codes, scale, "fp8" if algorithm == "FP8" else "int8_wo", dtype)
    kind, options = {
        "FP8_PER_CHANNEL_PER_TOKEN": (qtensor.FP8QTensor, {"scale": scale.reshape(-1, 1)}),
        "FP8_PB_WO": (qtensor.FP8QTensor, {"scale": scale.reshape(len(scale), -1), "block_sizes": {-1: 128, -2: 128}}),
        "NVFP4": (qtensor.NVFP4QTensor, {"double_scale": stored.get(f"{name}_scale_2"), "block_sizes": {-1: 16}}),
        "MXFP4": (qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}),
        "MXFP8": (qtensor.MXFP8QTensor, {}),
    }[algorithm]
    shape = torch.Size([len(codes), codes.shape[1] * (2 if "FP4" in algorithm else 1)])
    return kind(shape, dtype, codes).dequantize(dtype, **{"scale": scale} | options)


def read_ours(root):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    options = CompressedTensorsConfig(dequantize=True)
    model, info = AutoModelForCausalLM.from_pretrained(
        root / "ours", quantization_config=options, output_loading_info=True
    )
    assert not any(info.values()), info
    torch.save(model.state_dict(), root / "ours.pt")
    values = torch.load(root / "values.pt")
    coded, scales = MXFP4QTensor.quantize(values, 32)
    torch.save(coded.dequantize(scale=scales, block_sizes={-1: 32}), root / "values-mxfp4.pt")


def main(root):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_pretrained(root / "plain")
    for name, scheme in COMPRESSED.items():
        model = deepcopy(plain).to(torch.float16 if name.endswith("float16") else plain.dtype)
        torch.save(by_compressed_tensors(model, root / name, *scheme), root / f"{name}.pt")
    for name, preset in MODELOPT.items():
        torch.save(by_modelopt(deepcopy(plain), root / name, preset), root / f"{name}.pt")
    read_ours(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

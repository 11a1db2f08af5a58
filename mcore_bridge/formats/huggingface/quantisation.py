"""Tells how weights are quantised: from a config, from the files beside it, or from the tensors themselves."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import read_json
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.mapping.store import TensorInfo

Scheme = dict[str, Any]  # as `quantization_config` has it

READABLE = ("fp8", "mxfp4")
READABLE_BY_NAMES = ("block-wise FP8", "MXFP4")
# A loader that finds one of these takes the weights beside it for quantised.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "an unnamed scheme",
    "quant_model_description.json": "modelslim",
}
_KEYS = ("quantization_config", "compression_config")
# The tensors that each scheme keeps beside a weight or in its place. The first that is found names it.
_MARKS = {
    "bitsandbytes": r"\.(absmax|quant_map|quant_state\.\w+|SCB)$",
    "compressed-tensors": r"\.weight_(packed|shape|zero_point|global_scale)$",
    "GPTQ": r"\.g_idx$",
    "AWQ or GPTQ": r"\.(qweight|qzeros)$",
    "ModelOpt": r"\.weight_scale_2$|_quantizer\._",
    "block-wise FP8": r"_scale_inv$",
    "MXFP4": r"_proj_(blocks|scales)$",
    "per-tensor or per-channel scales, as ModelOpt and compressed-tensors write": r"\.(weight_scale|scale_weight)$",
}
_MATRIX_OF_A_LAYER = re.compile(r"(layers|\.\d+)\..*(weight\d*|weight_packed|_proj|_blocks)$")


def split_scheme(config: Mapping[str, Any]) -> tuple[dict[str, Any], Scheme | None]:
    """The config of the plain weights, and the scheme that it or a config within it gave."""
    plain, scheme = {}, None
    for key, value in config.items():
        if key in _KEYS and value and isinstance(value, dict):
            scheme = value
        elif key.endswith("_config") and isinstance(value, dict):
            plain[key], inner = split_scheme(value)
            scheme = scheme or inner
        else:
            plain[key] = value
    return plain, scheme


def scheme_of_side_files(folder: Path) -> Scheme | None:
    return next(({"quant_method": name} for file, name in SIDE_FILES.items() if (folder / file).is_file()), None)


def scheme_in(folder: Path) -> Scheme | None:
    with suppress(BridgeError):  # Whoever uses a damaged config reports it.
        if (folder / CONFIG).is_file() and (scheme := split_scheme(read_json(folder / CONFIG))[1]):
            return scheme
    return scheme_of_side_files(folder)


def is_readable(scheme: Scheme) -> bool:
    in_blocks = bool(scheme.get("weight_block_size")) and scheme.get("activation_scheme") != "static"
    return scheme.get("quant_method") == "mxfp4" or (scheme.get("quant_method") == "fp8" and in_blocks)


def name_of(scheme: Scheme) -> str:
    unnamed = "bitsandbytes" if scheme.keys() & {"load_in_4bit", "load_in_8bit"} else "an unnamed scheme"
    return str(scheme.get("quant_method") or ("modelopt" if "quant_algo" in scheme else unnamed))


def scheme_by_names(names: Collection[str]) -> str | None:
    found = list(filter(re.compile("|".join(_MARKS.values())).search, names))
    return next((scheme for scheme, mark in _MARKS.items() if any(re.search(mark, name) for name in found)), None)


def quantised_tensors(tensors: Mapping[str, TensorInfo], saved: Collection[str]) -> list[str]:
    """Those that hold codes, which mean nothing without a scale. `saved` are all names, with any that were skipped."""
    narrow = [
        name
        for name, info in tensors.items()
        if (info.dtype.itemsize == 1 or "int" in info.dtype.name) and len(info.shape) > 1
    ]
    if narrow and scheme_by_names(saved):
        return [name for name in narrow if not name.endswith("bias")]  # GPT-2 stores its masks under that name.
    # bitsandbytes can keep its codes in any dtype.
    stated = [name for name in tensors if f"{name}.absmax" in saved]
    return stated or list(filter(_MATRIX_OF_A_LAYER.search, narrow))


def refusal(
    origin: object,
    coded: Sequence[str],
    tensors: Mapping[str, TensorInfo],
    saved: Collection[str],
    scheme: Scheme | None = None,
) -> str:
    """Why the `coded` tensors, or weights of this `scheme`, cannot be read."""
    name = name_of(scheme) if scheme else scheme_by_names(saved) or "its scales are missing"
    way_out = "Convert the model's unquantised release, or dequantise it with the library that wrote it."
    if not coded:
        return (
            f"{origin} is quantised ({name}), by its config or a file beside it, and that cannot be read. {way_out} "
            "If the weights are plain, remove that statement."
        )
    return (
        f"{origin} is quantised ({name}): it has {some_of(coded, 2)} in {tensors[coded[0]].dtype}. Only block-wise "
        f"FP8 and MXFP4 can be read, under Hugging Face names and with their config.json. {way_out}"
    )

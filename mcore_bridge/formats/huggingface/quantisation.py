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

_SCALED = "per-tensor or per-channel scales, as ModelOpt and compressed-tensors write"
# For each method that can be read, the marks that its tensors may have.
_READABLE: dict[str, tuple[str | None, ...]] = {
    "fp8": ("FP8", _SCALED, None),
    "mxfp8": ("FP8",),
    "mxfp4": ("MXFP4",),
    "compressed-tensors": ("compressed-tensors", _SCALED),
    "modelopt": ("ModelOpt", _SCALED),
}
MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W8A16"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)
_COMPRESSED_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_FILE = "hf_quant_config.json"
# A loader that finds one of these takes the weights beside it for quantised.
SIDE_FILES = {
    _MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "an unnamed scheme",
    "quant_model_description.json": "modelslim",
}
_KEYS = ("quantization_config", "compression_config")
# The tensors that each scheme keeps beside a weight or in its place. The first that is found names it.
_MARKS = {
    "bitsandbytes": r"\.(absmax|quant_map|quant_state\.\w+|SCB)$",
    "compressed-tensors": r"\.weight_(packed|shape|zero_point|global_scale|g_idx)$",
    "GPTQ": r"\.g_idx$",
    "AWQ or GPTQ": r"\.(qweight|qzeros)$",
    "ModelOpt": r"\.weight_scale_2$|_quantizer\._",
    "FP8": r"_scale_inv$",
    "MXFP4": r"_proj_(blocks|scales)$",
    _SCALED: r"\.(weight_scale|scale_weight)$",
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
    if scheme and "expert_dtype" in plain:  # DeepSeek-V4 keeps this part of its scheme outside.
        scheme = {"expert_dtype": plain.pop("expert_dtype"), **scheme}
    return plain, scheme


def scheme_of_side_files(folder: Path) -> Scheme | None:
    with suppress(BridgeError):  # A damaged one still names the scheme.
        if (folder / _MODELOPT_FILE).is_file():
            settings = read_json(folder / _MODELOPT_FILE)
            return {**(_table(settings.get("quantization")) or settings), "quant_method": "modelopt"}
    return next(({"quant_method": name} for file, name in SIDE_FILES.items() if (folder / file).is_file()), None)


def scheme_in(folder: Path) -> Scheme | None:
    with suppress(BridgeError):  # Whoever uses a damaged config reports it.
        if (folder / CONFIG).is_file() and (scheme := split_scheme(read_json(folder / CONFIG))[1]):
            return scheme
    return scheme_of_side_files(folder)


def is_readable(scheme: Scheme) -> bool:
    return name_of(scheme) in _READABLE and not _obstacle(scheme)


def explains(scheme: Scheme, names: Collection[str]) -> bool:
    """Whether tensors of these names could be in this scheme, which is another folder's."""
    return scheme_by_names(names) in _READABLE.get(name_of(scheme), ())


def _obstacle(scheme: Scheme) -> str | None:
    """The setting that keeps a known method from being read."""
    method = name_of(scheme)
    if method == "fp8" and scheme.get("fmt") not in (None, "e4m3", "e4m3fn", "float8_e4m3fn"):
        return f"the fmt {scheme['fmt']}"
    if method == "compressed-tensors":
        if _table(scheme.get("sparsity_config")).get("format", "dense") != "dense":
            return "a sparsity_config"
        if scheme.get("transform_config"):
            return "a transform_config"
        formats = (part.get("format") for part in (scheme, *_tables_in(scheme.get("config_groups"))))
        return next((f"the format {name}" for name in formats if name and name not in _COMPRESSED_FORMATS), None)
    if method == "modelopt":
        if "quant_algo" not in scheme and not scheme.get("config_groups") and not scheme.get("kv_cache_quant_algo"):
            return "no quant_algo"
        known = (None, "MIXED_PRECISION", *MODELOPT_ALGORITHMS)
        algorithms = (part.get("quant_algo") for part in (scheme, *_tables_in(scheme.get("quantized_layers"))))
        return next((f"the quant_algo {name}" for name in algorithms if name not in known), None)
    return None


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _tables_in(value: object) -> list[dict[str, Any]]:
    return list(map(_table, _table(value).values()))


def name_of(scheme: Scheme) -> str:
    unnamed = "bitsandbytes" if scheme.keys() & {"load_in_4bit", "load_in_8bit"} else "an unnamed scheme"
    name = str(scheme.get("quant_method") or ("modelopt" if "quant_algo" in scheme else unnamed))
    return "modelopt" if name.startswith("modelopt_") else name


def scheme_by_names(names: Collection[str]) -> str | None:
    found = list(filter(re.compile("|".join(_MARKS.values())).search, names))
    return next((scheme for scheme, mark in _MARKS.items() if any(re.search(mark, name) for name in found)), None)


def quantised_tensors(tensors: Mapping[str, TensorInfo], saved: Collection[str]) -> list[str]:
    """Those that hold codes, which mean nothing without a scale. `saved` are all names, with any that were skipped."""
    narrow = [
        name
        for name, info in tensors.items()
        if (info.dtype.itemsize == 1 or ("int" in info.dtype.name and info.dtype.itemsize < 8)) and len(info.shape) > 1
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
    obstacle = f" with {setting}" if scheme and (setting := _obstacle(scheme)) else ""
    way_out = "Convert the model's unquantised release, or dequantise it with the library that wrote it."
    if not coded:
        return (
            f"{origin} is quantised ({name}){obstacle}, by its config or a file beside it, and that cannot be read. "
            f"{way_out} If the weights are plain, remove that statement."
        )
    return (
        f"{origin} is quantised ({name}){obstacle}: it has {some_of(coded, 2)} in {tensors[coded[0]].dtype}, which "
        f"cannot be read. FP8, MXFP4 and most files of compressed-tensors and ModelOpt can, under Hugging Face names "
        f"and with their config.json. {way_out}"
    )

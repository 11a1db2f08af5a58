"""Quantised releases as sources, and FP8 as an output."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.qkv_apart import with_parts
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.mapping.store import Store
from mcore_bridge.registry import Model
from mcore_bridge.transforms import fp8
from mcore_bridge.transforms.mxfp4 import Mxfp4Source


def dequantised(checkpoint: Checkpoint, scheme: Mapping[str, Any], wanted: str | None) -> Checkpoint:
    """The weights with plain values, rounded once: to the dtype that is `wanted`, or else to the config's."""
    description = checkpoint.description
    settings = Config(scheme, f"The {scheme['quant_method']} quantization_config of {checkpoint.path}")
    stated = description.stated_dtype("bfloat16")
    dtype, method = parse_float_dtype(wanted or stated, f"dtype in {description.origin}"), settings.get("quant_method")
    weights: Store
    if method == "mxfp4":
        weights = Mxfp4Source(checkpoint.weights, dtype, checkpoint.path)
    else:
        settings.require("fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
        block = settings.items("weight_block_size")
        if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
            settings.refuse("weight_block_size", "Only FP8 in blocks can be read, not per-tensor FP8.")
        settings.require("activation_scheme", "dynamic")
        weights = fp8.Fp8Source(checkpoint.weights, tuple(block), dtype, checkpoint.path)
    count = len(checkpoint.weights.tensors) - len(weights.tensors)
    if not count:
        return checkpoint
    checkpoint.account.notes.append(f"Dequantised {count:,} tensors from {method} to {dtype}.")
    return replace(checkpoint, format=f"{checkpoint.format} {method}", weights=weights)


def fp8_matrices(model: Model) -> tuple[set[str], list[str]]:
    """The matrices that are quantised, which are the layers' large projections, and the modules that are not."""
    apart = [with_parts(rule, model.family, model.arch) for rule in model.rules if rule.key_prefix == VISUAL]
    matrices = [(rule, link.far) for rule in (*model.rules, *apart) if len(rule.shape) == 2 for link in rule.links]
    chosen = {
        far.name
        for rule, far in matrices
        if rule.key_prefix != VISUAL and "linear_" in rule.key and rule.key.endswith(".weight")
        if far.axes == (0, 1) and len(far.shape) == 2
    }
    if not chosen:
        raise BridgeError(f"A {model.family.model_type} model has no matrices that servers take in FP8.")
    others = (far.name.removesuffix(".weight") for _, far in matrices if far.name not in chosen)
    # Servers look for a layer's experts under the name of their module, and take them for FP8 if that is not listed.
    stacks = (far.name for rule, far in matrices if rule.expert is not None and far.name not in chosen)
    modules = (re.sub(*model.family.expert_module, name) for name in stacks)
    return chosen, list(dict.fromkeys([*others, *modules, "lm_head"]))


def in_fp8(checkpoint: Checkpoint) -> Checkpoint:
    chosen, others = fp8_matrices(checkpoint.model)
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(fp8.BLOCK),
        "modules_to_not_convert": others,
    }
    checkpoint.account.notes.append(f"Quantised {len(chosen):,} matrices to FP8, but not {some_of(others, 3)}.")
    description = checkpoint.description
    quantised = replace(description.with_config(description.config), quantization=settings)
    return replace(checkpoint, weights=fp8.Fp8Target(checkpoint.weights, chosen), known_description=quantised)

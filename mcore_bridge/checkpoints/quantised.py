"""Quantised releases as sources, and as outputs."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.qkv_apart import with_parts
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.schemes import compressed_tensors, fp8, modelopt, mxfp4
from mcore_bridge.checkpoints.schemes.release import Release
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.quantisation import Scheme, name_of
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.mapping.store import Store
from mcore_bridge.registry import Model
from mcore_bridge.transforms.dequantise import Dequantised
from mcore_bridge.transforms.fp8 import BLOCK, Fp8Target
from mcore_bridge.transforms.quantise import GROUP, Int4Target, Mxfp4Target

_READERS = {
    "fp8": fp8.coded_tensors,
    "mxfp8": fp8.coded_tensors,
    "mxfp4": mxfp4.coded_tensors,
    "compressed-tensors": compressed_tensors.coded_tensors,
    "modelopt": modelopt.coded_tensors,
}
# They tell a server how to round activations and its cache, so the plain model has no use for them.
_FOR_SERVING = re.compile(
    r"[._]activation_scale$|\.(input|output)_(scale|global_scale|zero_point)$"
    r"|(attn|attention|mixer|_proj)\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_bias)$"
)
# Without these, the weights compute something else.
_NEEDED = re.compile(r"\.(pre_quant_scale|svdquant_lora_[ab]|weight_(zero_point|g_idx|global_scale|scale_2))$")


def dequantised(checkpoint: Checkpoint, scheme: Scheme, wanted: str | None, saved: Collection[str]) -> Checkpoint:
    """The weights with plain values, in the dtype that is `wanted`, or else in the config's.

    `saved` are all names, with any that were skipped.
    """
    description, account, method = checkpoint.description, checkpoint.account, name_of(scheme)
    settings = Config(scheme | {"quant_method": method}, f"The {method} quantization_config of {checkpoint.path}")
    text = Config(description.config, description.origin).section("text_config")
    stated = description.stated_dtype(text.get("dtype") or text.get("torch_dtype") or "bfloat16")
    dtype = parse_float_dtype(wanted or stated, f"dtype in {description.origin}")
    release = Release(checkpoint.weights, settings, dtype, checkpoint.path)
    coded = dict(_READERS[method](release))
    if twice := [name for name, one in coded.items() if name != one.codes and name in release.stored.tensors]:
        release.refuse(f"it holds {some_of(twice, 2)} both plain and in codes")
    weights: Store = Dequantised(release.stored, coded, dtype)
    used = {part for one in coded.values() for part in one.parts}
    needed = (name for name in saved if _NEEDED.search(name) and name.rpartition(".")[0] + ".weight" in weights.tensors)
    if unused := [name for name in needed if name not in used]:
        release.refuse(f"its weights would be wrong without {some_of(unused, 2)}, which would go unused")
    for_serving = list(filter(_FOR_SERVING.search, weights.tensors))
    if for_serving and description.is_supported:
        own = {link.far.name for rule in description.model.rules for link in rule.links}
        for_serving = [name for name in for_serving if description.model.family.published(name) not in own]
    weights = account.skip(weights, for_serving, "a scale for quantised activations or a quantised cache")
    if not coded:
        return replace(checkpoint, weights=weights)
    account.notes.append(f"Dequantised {len(coded):,} tensors from {method} to {dtype}.")
    return replace(checkpoint, format=f"{checkpoint.format} {method}", weights=weights)


class Quantiser(NamedTuple):
    """What a `quant_method` does to one model."""

    chosen: Collection[str]
    scheme: Scheme
    target: Callable[[Store, Collection[str]], Store]
    summary: str


def quantiser_for(model: Model, method: str) -> Quantiser:
    return {"fp8": _to_fp8, "int4": _to_int4, "mxfp4": _to_mxfp4}[method](model)


def quantised(checkpoint: Checkpoint, method: str) -> Checkpoint:
    chosen, scheme, target, summary = quantiser_for(checkpoint.model, method)
    checkpoint.account.notes.append(f"Quantised {len(chosen):,} {summary}.")
    tensors = checkpoint.weights.tensors
    shapes = {name: tensors[name].shape for name in sorted(chosen) if name in tensors} if method == "fp8" else {}
    side = max(BLOCK)
    if partial := [name for name, shape in shapes.items() if any(size > side and size % side for size in shape)]:
        checkpoint.account.warnings.append(
            f"The last blocks of {some_of(partial, 3)} are partial. transformers dequantises such a matrix wrongly, "
            "with no error, so load this output only in a server that takes them."
        )
    description = replace(checkpoint.description.with_config(checkpoint.description.config), quantization=scheme)
    return replace(checkpoint, weights=target(checkpoint.weights, chosen), known_description=description)


def fp8_matrices(model: Model) -> tuple[set[str], list[str]]:
    """The matrices that are quantised, which are the layers' large projections, and the modules that are not."""
    spellings = [(rule, with_parts(rule, model.family, model.arch)) for rule in model.rules if len(rule.shape) == 2]
    matrices = [(rule, link.far) for rule, apart in spellings for link in (*rule.links, *apart.links)]
    split = {rule.key for rule, apart in spellings if apart is not rule}  # transformers would drop their scales.
    chosen = {
        far.name
        for rule, far in matrices
        if rule.key_prefix != VISUAL and "linear_" in rule.key and rule.key.endswith((".weight", "_o_group_proj"))
        if far.axes == (0, 1) and len(far.shape) == 2
        if "linear_weights_proj" not in rule.key  # Servers keep the weights of an indexer's heads in float32.
        if "compressor." not in rule.key and rule.key not in split
    }
    if not chosen:
        raise BridgeError(f"A {model.family.model_type} model has no matrices that servers take in FP8.")
    others = (far.name.removesuffix(".weight") for _, far in matrices if far.name not in chosen)
    # Servers look for a layer's experts under the name of their module, and take them for FP8 if that is not listed.
    stacks = (far.name for rule, far in matrices if rule.expert is not None and far.name not in chosen)
    modules = [re.sub(*model.family.expert_module, name) for name in stacks]
    modules += [name.replace(".moe.", ".mlp.") for name in modules]  # transformers renames that block, but not here.
    return chosen, list(dict.fromkeys([*others, *modules, "lm_head"]))


def _to_fp8(model: Model) -> Quantiser:
    chosen, others = fp8_matrices(model)
    scheme = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        "modules_to_not_convert": others,
    }
    return Quantiser(chosen, scheme, Fp8Target, f"matrices to FP8, but not {some_of(others, 3)}")


def _routed_experts(model: Model) -> set[str]:
    """The tensors that hold their matrices."""
    rules = (rule for rule in model.rules if rule.expert is not None and len(rule.shape) == 2)
    return {link.far.name for rule in rules for link in rule.links}


def _to_int4(model: Model) -> Quantiser:
    experts = _routed_experts(model)
    if not experts or not all(re.search(r"\.experts\.\d+\.\w+\.weight$", name) for name in experts):
        raise BridgeError(
            f"int4 quantises routed experts that are each a module, as Kimi's are, and this {model.family.model_type} "
            "model has none such. Use fp8, or quantise the plain output with llm-compressor."
        )
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    group = {"targets": ["Linear"], "weights": weights | {"dynamic": False}, "input_activations": None}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"output_activations": None}},
        # All but the experts, under whatever prefix a server has them.
        "ignore": ["lm_head", r"re:(?!.*\.experts(\.|$)).*"],
        "kv_cache_scheme": None,
    }
    return Quantiser(experts, scheme, Int4Target, "matrices of routed experts to INT4, and nothing else")


def _to_mxfp4(model: Model) -> Quantiser:
    experts, names = _routed_experts(model), {link.far.name for rule in model.rules for link in rule.links}
    if not experts or not all(f"{name}_bias" in names for name in experts):
        raise BridgeError(
            "mxfp4 quantises routed experts that are stacked and have biases, as gpt-oss's are, and this "
            f"{model.family.model_type} model has none such. Use fp8 or int4."
        )
    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": others}
    return Quantiser(experts, scheme, Mxfp4Target, "stacks of experts to MXFP4, and nothing else")

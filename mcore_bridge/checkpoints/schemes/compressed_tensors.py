"""`compressed-tensors`: integers, FP8 and FP4. The library rounds each product to the dtype of its scale."""

import re
from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.checkpoints.schemes.release import FLOATS, Release
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.dtypes import BFLOAT16, E4M3
from mcore_bridge.transforms.dequantise import FP4, FP8, INT8, PACKED_INTEGERS, Coded


def coded_tensors(release: Release) -> Iterator[tuple[str, Coded]]:
    groups = _Groups(release)
    for name, info in release.stored.tensors.items():
        if name.endswith(".weight_packed") or (name.endswith(".weight") and info.dtype.itemsize == 1):
            plain = name.removesuffix("_packed")
            yield plain, _coded(release, plain, name, groups.weights_of(plain.removesuffix(".weight")))


class _Groups:
    """The `config_groups` that quantise weights."""

    def __init__(self, release: Release) -> None:
        self._release, listed = release, release.settings.section("config_groups")
        groups = [group for group in map(listed.section, listed.values) if group.get("weights")]
        self._only = groups[0].section("weights") if len(groups) == 1 else None
        self._targets = {str(target): group.section("weights") for group in groups for target in group.items("targets")}
        self._patterns = sorted(target for target in self._targets if target.startswith("re:"))

    def weights_of(self, module: str) -> Config:
        """The settings of the target that fits best: a name, then a pattern, then the class."""
        if found := self._only or self._targets.get(module):
            return found
        try:
            target = next((pattern for pattern in self._patterns if re.match(pattern[3:], module)), "Linear")
        except re.error as error:
            self._release.refuse(f"the target {error.pattern!r} is no regular expression")
        if target not in self._targets:
            self._release.refuse(f"{module} holds codes, but none of the config_groups has it among its targets")
        return self._targets[target]


def _coded(release: Release, plain: str, codes: str, weights: Config) -> Coded:
    bits, kind, scales = weights.count("num_bits", 8), str(weights.get("type", "int")).lower(), f"{plain}_scale"
    label, packed = f"{kind}{bits}", codes != plain
    if label == "float4" and packed:
        rows, pairs = release.matrix(codes, "uint8", label)
        meaning, shape = FP4, (rows, 2 * pairs)
    elif label in ("int4", "int8") and packed:
        meaning, shape = PACKED_INTEGERS[bits], _unpacked_shape(release, plain, codes, weights, 32 // bits)
    elif (label == "float8" or (kind == "int" and bits <= 8)) and not packed:
        rows, columns = release.matrix(codes, "int8" if kind == "int" else E4M3.name, label)
        meaning, shape = INT8 if kind == "int" else FP8, (rows, columns)
    else:
        release.refuse(f"{codes} is in {label}, which cannot be read")
    coded = Coded(codes, meaning, shape, scales, _block(release, weights, shape), products_in=BFLOAT16)
    coded = replace(coded, recorded_shape=release.optional(f"{plain}_shape"))
    if weights.get("strategy") == "tensor_group" or release.optional(f"{plain}_global_scale"):
        divisor = release.require(f"{plain}_global_scale", ["float32"], (1,), codes)
        coded = release.scaled(replace(coded, divisor=divisor), [E4M3.name] if label == "float4" else [])
    elif label == "float4":
        release.scaled(coded, ["uint8"])
    else:
        release.scaled(coded, (*FLOATS, "uint8") if label == "float8" else FLOATS)
        if (dtype := release.stored.tensors[scales].dtype).is_float:
            coded = replace(coded, products_in=dtype)
    return _with_order(release, _with_zero_points(release, coded, plain, weights), plain, weights)


def _unpacked_shape(release: Release, plain: str, codes: str, weights: Config, per_word: int) -> tuple[int, int]:
    """Groups of whole words leave no padding, which spares a read for each of a large model's many experts."""
    rows, words = release.matrix(codes, "int32", "pack-quantized")
    if (group := weights.count("group_size", -1, minimum=-1)) > 0 and group % per_word == 0:
        return rows, words * per_word
    recorded = release.stored.read(release.require(f"{plain}_shape", ["int64", "int32"], (2,), codes)).ravel().tolist()
    if [recorded[0], -(-recorded[1] // per_word)] != [rows, words]:
        release.refuse(f"{plain}_shape is {recorded}, which does not fit {release.stored.tensors[codes]}")
    return rows, recorded[1]


def _block(release: Release, weights: Config, shape: Shape) -> Shape:
    group = weights.count("group_size", 0, minimum=-1)
    strategy = weights.get("strategy", "group" if group > 0 else "channel" if group else "tensor")
    if strategy in ("group", "tensor_group"):
        return 1, weights.count("group_size")
    if strategy in ("tensor", "channel"):
        return shape if strategy == "tensor" else (1, shape[1])
    sides = weights.get("block_structure")
    if strategy != "block" or not re.fullmatch(r"\[?[1-9]\d*(x|, )[1-9]\d*\]?", str(sides)):
        release.refuse(f"the strategy {strategy!r} with the block_structure {sides!r} cannot be read")
    return tuple(map(int, re.findall(r"\d+", str(sides))))


def _with_zero_points(release: Release, coded: Coded, plain: str, weights: Config) -> Coded:
    info = release.stored.tensors.get(name := f"{plain}_zero_point")
    if info is None and weights.flag("symmetric", True):
        return coded
    if info and info.dtype.name == "int32" and coded.meaning in PACKED_INTEGERS.values():
        shape = -(-coded.grid[0] // (4 * coded.meaning.per_byte)), coded.grid[1]
        if info.shape != shape:
            release.refuse(f"{name} is {info}, where {list(shape)} is needed")
    else:
        release.require(name, ["int8", E4M3.name], coded.grid, coded.codes)
    return replace(coded, zero_points=name)


def _with_order(release: Release, coded: Coded, plain: str, weights: Config) -> Coded:
    name = f"{plain}_g_idx"
    if weights.get("actorder") not in (True, "group", "dynamic") and not release.optional(name):
        return coded
    info = release.stored.tensors.get(name)
    if info is None or (info.dtype.name, info.shape) != ("int32", coded.shape[1:]):
        release.refuse(f"{name} is {info or 'missing'}, but actorder needs an int32 for each column")
    return replace(coded, column_groups=name)

"""`modelopt`: NVIDIA's FP8, NVFP4, MXFP4, MXFP8 and INT8."""

from collections.abc import Iterator

from mcore_bridge.architecture.config import Config
from mcore_bridge.checkpoints.schemes.release import FLOATS, POWERS_OF_TWO, Release
from mcore_bridge.formats.huggingface.quantisation import MODELOPT_ALGORITHMS
from mcore_bridge.mapping.dtypes import E4M3
from mcore_bridge.transforms.dequantise import FP4, FP8, INT8, Coded, Codes

_NVFP4 = Codes(FP4.values + 0)  # The library's table has no negative zero.


def coded_tensors(release: Release) -> Iterator[tuple[str, Coded]]:
    layers = release.settings.section("quantized_layers")
    for name, info in release.stored.tensors.items():
        if name.endswith(".weight") and info.dtype.itemsize == 1:
            # A mixed model lists each module, or the one that holds a layer's experts.
            owners = (name.rsplit(".", depth)[0] for depth in (1, 2, 3))
            settings = next((layers.section(owner) for owner in owners if layers.get(owner)), release.settings)
            yield name, _coded(release, name, settings)


def _coded(release: Release, name: str, settings: Config) -> Coded:
    algorithm, scales = str(settings.get("quant_algo")), f"{name}_scale"
    if algorithm not in MODELOPT_ALGORITHMS:
        release.refuse(f"{name} holds codes, but its quant_algo is {algorithm}")
    if "FP4" in algorithm:
        rows, pairs = release.matrix(name, "uint8", algorithm)
        if "MXFP4" in algorithm:
            return release.scaled(Coded(name, FP4, (rows, 2 * pairs), scales, (1, 32)), POWERS_OF_TWO)
        factor = release.require(f"{name}_scale_2", ["float32"], (1,), name)
        block = 1, settings.count("group_size", 16)
        return release.scaled(Coded(name, _NVFP4, (rows, 2 * pairs), scales, block, factor=factor), [E4M3.name])
    meaning = INT8 if algorithm == "W8A16" else FP8
    shape = release.matrix(name, "int8" if meaning is INT8 else E4M3.name, algorithm)
    if algorithm == "MXFP8":
        return release.scaled(Coded(name, FP8, shape, scales, (1, 32)), POWERS_OF_TWO)
    if algorithm == "FP8_PB_WO":
        sides: tuple[int, ...] = (settings.count("group_size", 128),) * 2
    else:
        sides = shape if algorithm == "FP8" else (1, shape[1])
    # The library rounds these scales to the dtype of the result before it multiplies.
    return release.scaled(Coded(name, meaning, shape, scales, sides, scales_in=release.dtype), FLOATS)

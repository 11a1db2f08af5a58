"""`fp8` and `mxfp8`, as transformers reads them: a scale for each block, row or tensor, and experts in MXFP4."""

from collections.abc import Iterator

from mcore_bridge.checkpoints.schemes.release import FLOATS, POWERS_OF_TWO, Release
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.dtypes import E4M3
from mcore_bridge.transforms.dequantise import FP4, FP8, Coded, grid_of
from mcore_bridge.transforms.fp8 import BLOCK


def coded_tensors(release: Release) -> Iterator[tuple[str, Coded]]:
    for name, info in release.stored.tensors.items():
        if info.dtype.itemsize > 1 or len(info.shape) < 2 or name.endswith(("_scale_inv", "_scale", ".scale")):
            continue
        spellings = f"{name}_scale_inv", f"{name.removesuffix('.weight')}.scale", f"{name}_scale"
        scales = next(filter(release.optional, spellings), None)
        if info.dtype == E4M3:
            coded = Coded(name, FP8, info.shape, scales or spellings[0], _block(release, info.shape, scales))
        elif scales and info.dtype.name in ("int8", "float4_e2m1fn_x2"):
            coded = Coded(name, FP4, (*info.shape[:-1], 2 * info.shape[-1]), scales, (1, 32))
        else:
            continue
        yield name, release.scaled(coded, (*FLOATS, *POWERS_OF_TWO))


def _block(release: Release, shape: Shape, scales: str | None) -> Shape:
    if block := release.settings.items("weight_block_size"):
        if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
            release.settings.refuse("weight_block_size", "It must be two positive numbers, or null.")
        return tuple(block)
    grid = release.stored.tensors[scales].shape if scales else None
    # Without the key, transformers means its default, and vLLM one scale for the tensor.
    if "weight_block_size" not in release.settings.values and grid == grid_of(shape, BLOCK):
        return BLOCK
    return (1 if grid == (*shape[:-1], 1) else shape[-2]), shape[-1]

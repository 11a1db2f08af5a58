"""`mxfp4`, as gpt-oss has it: experts of [experts, out, in / 32, 16], which are [experts, in, out] when plain."""

from collections.abc import Iterator

from mcore_bridge.checkpoints.schemes.release import Release
from mcore_bridge.transforms.dequantise import FP4, Coded


def coded_tensors(release: Release) -> Iterator[tuple[str, Coded]]:
    for name, info in release.stored.tensors.items():
        if name.endswith("_blocks"):
            if info.shape[3:] != (16,) or info.dtype.name != "uint8":
                release.refuse(f"{name} is {info}, which is not MXFP4 as gpt-oss packs it")
            plain, shape = name.removesuffix("_blocks"), (*info.shape[:2], info.shape[2] * 32)
            yield plain, release.scaled(Coded(name, FP4, shape, f"{plain}_scales", (1, 32), transposed=True), ["uint8"])

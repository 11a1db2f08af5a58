"""Block-wise FP8 for exported tensors, on their own device. It gives the bits that a file conversion gives."""

from collections.abc import Collection, Iterable, Iterator

import torch

from mcore_bridge.live.exchange import Step
from mcore_bridge.transforms.fp8 import BLOCK, LARGEST, SCALE, scales_for


def quantised(steps: Iterable[Step], chosen: Collection[str]) -> Iterator[Step]:
    for name, tensor in steps:
        if name not in chosen:
            yield name, tensor
            continue
        if tensor is None:
            yield from ((name, None), (name + SCALE, None))
            continue
        (rows, columns), (height, width) = tensor.shape, BLOCK
        padded = torch.nn.functional.pad(tensor.float(), (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = scales_for(blocks.abs().amax(dim=(1, 3), keepdim=True), torch)
        values = (blocks / scales).clamp_(-LARGEST, LARGEST).view_as(padded)[:rows, :columns]
        yield name, values.to(torch.float8_e4m3fn).contiguous()
        yield name + SCALE, scales[:, 0, :, 0].contiguous()

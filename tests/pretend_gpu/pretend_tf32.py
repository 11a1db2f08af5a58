"""With PRETEND_TF32=1, float32 products round their inputs to TF32 whenever a card's would.

torch's do so as its switches say, and Transformer Engine's always. NVIDIA_TF32_OVERRIDE=0 overrules both, but cuBLAS
reads it only once, for the first product of a process.
"""

import functools
import os

import te_kernels
import torch
from torch.overrides import TorchFunctionMode

# Each with the places of its two factors.
PRODUCTS = dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "_grouped_mm", "grouped_mm"), (0, 1))
PRODUCTS |= dict.fromkeys(("addmm", "baddbmm"), (1, 2))
CONVOLUTIONS = dict.fromkeys(("conv1d", "conv2d", "conv3d"), (0, 1))


@functools.cache
def _overruled():
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def _rounded(tensor):
    """To ten bits of mantissa. The gradient passes as it is."""
    if tensor.dtype != torch.float32:
        return tensor
    values = tensor.detach()
    return tensor + (((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) - values)


class TensorCores(TorchFunctionMode):
    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if (factors := PRODUCTS.get(name) or CONVOLUTIONS.get(name)) and not _overruled():
            switch = torch.backends.cuda.matmul if name in PRODUCTS else torch.backends.cudnn.conv
            if switch.fp32_precision == "tf32":
                args = [_rounded(given) if place in factors else given for place, given in enumerate(args)]
        return func(*args, **kwargs or {})


def install():
    if os.environ.get("PRETEND_TF32") != "1":
        return
    product = te_kernels.product

    def rounding(a, transa, b, transb):
        return product(a, transa, b, transb) if _overruled() else product(_rounded(a), transa, _rounded(b), transb)

    te_kernels.product = rounding
    TensorCores().__enter__()

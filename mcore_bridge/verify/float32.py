"""True float32 on a GPU. Its usual products round their inputs to TF32, which is ten times the check's tolerance."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mcore_bridge.modeling.engine import engine_obstacle
from mcore_bridge.modeling.ranks import device
from mcore_bridge.variables import variables

_PROBE_SIZE = 512  # cuBLAS may do a small product without tensor cores.


@contextmanager
def true_float32() -> Iterator[None]:
    """Within the block, torch's float32 products and convolutions are exact, and if possible Transformer Engine's.

    Transformer Engine always asks cuBLAS for TF32, and only the variable overrules that. cuBLAS reads it once, for
    the first product of a process, so `engine_rounds` must tell whether it came in time.
    """
    with ExitStack() as stack:
        stack.enter_context(variables(NVIDIA_TF32_OVERRIDE="0"))
        for kind in {"cpu", device().type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        backends: Any = torch.backends
        if hasattr(backends.cudnn, "conv"):  # torch 2.9 and later
            for switch in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
                stack.callback(_restore, switch, switch.fp32_precision)
                switch.fp32_precision = "ieee"
        else:
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        # The older switch must agree with those above. TORCH_ALLOW_TF32_CUBLAS_OVERRIDE only gives its first value.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _restore(switch: Any, precision: str) -> None:
    """A switch that is "none" reads as its backend's does, and so goes on following that one."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def engine_rounds() -> bool:
    """Whether Transformer Engine's float32 products use TF32 in this process. It tries one."""
    if engine_obstacle():
        return False
    from transformer_engine.pytorch import Linear

    options = {"bias": False, "params_dtype": torch.float32, "device": device()}
    identity = Linear(_PROBE_SIZE, _PROBE_SIZE, init_method=torch.nn.init.eye_, **options)
    values = torch.full((_PROBE_SIZE, _PROBE_SIZE), 1 + 2**-12, dtype=torch.float32, device=device())
    with torch.no_grad():
        return torch.equal(identity(values), torch.ones_like(values))

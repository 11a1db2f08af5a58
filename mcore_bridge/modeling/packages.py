"""Repairs what megatron-core leaves undefined where Transformer Engine or flash-linear-attention is not installed."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

# Without Transformer Engine these names hold None or a mock, on which `isinstance` raises.
_ENGINE_CLASSES = {
    "transformer.multi_latent_attention": ("TELinear", "TELayerNormColumnParallelLinear", "QuantizedTensor"),
    "tensor_parallel.inference_layers": ("InferenceColumnParallelLinear", "InferenceLayerNormColumnParallelLinear"),
}


def repair_missing_packages() -> None:
    """Define the names that megatron-core reads although their import failed. A name that works is left alone.

    The repairs last, because a training loop reads these names in each forward and backward pass.
    """
    vars(megatron_module("transformer.moe.moe_utils")).setdefault("te_general_gemm", None)
    vars(megatron_module("ssm.gated_delta_net")).setdefault("l2norm", l2norm)
    _repair_recomputation(megatron_module("tensor_parallel.random"))
    for path, names in _ENGINE_CLASSES.items():
        module = megatron_module(path)
        for name in names:
            if not isinstance(getattr(module, name, object), type):
                setattr(module, name, type(name, (), {}))


def _repair_recomputation(module: Any) -> None:
    """Version 0.16 asks Transformer Engine whether FP8 is on, even where it recomputes one module without it."""
    if not getattr(module, "HAVE_TE", True):
        vars(module).setdefault("FP8GlobalStateManager", SimpleNamespace(is_fp8_enabled=lambda: False))
        for name in ("activation_recompute_forward", "fp8_autocast"):
            vars(module).setdefault(name, lambda **_: nullcontext())


def megatron_module(path: str) -> Any:
    return importlib.import_module(f"megatron.core.{path}")


def delta_net_modules() -> list[Any]:
    """The modules that hold the delta net's imports from flash-linear-attention: one in 0.16, and more since."""
    package = megatron_module("ssm.gated_delta_net")
    return [package, *(getattr(package, name) for name in ("common", "gdn") if hasattr(package, name))]


def l2norm(values: torch.Tensor, dim: int = -1, eps: float = 1e-6) -> torch.Tensor:
    """The one function of flash-linear-attention that version 0.16's delta net needs on its path in plain torch."""
    return values * torch.rsqrt(values.square().sum(dim, keepdim=True) + eps)

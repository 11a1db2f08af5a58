"""The pretended GPU computes nothing that it has no stand-in for. A real one has none to test."""

import sys

import pytest
import torch

from mcore_bridge.modeling.engine import engine_obstacle

pytestmark = [
    pytest.mark.skipif("te_extension" not in sys.modules, reason="needs the pretended GPU"),
    pytest.mark.skipif(bool(engine_obstacle()), reason="needs Transformer Engine"),
]


def test_an_unknown_kernel_raises_by_name():
    from transformer_engine.pytorch import LayerNormMLP

    with pytest.raises(NotImplementedError, match=r"transformer_engine_torch\.swiglu has no stand-in"):
        LayerNormMLP(16, 32, activation="swiglu")(torch.ones(4, 16, device="cuda"))


def test_an_unknown_option_of_a_known_kernel_raises_by_name():
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    with pytest.raises(NotImplementedError, match="has no gelu"):
        general_gemm(torch.ones(4, 4), torch.ones(4, 4), out_dtype=torch.float32, gelu=True)

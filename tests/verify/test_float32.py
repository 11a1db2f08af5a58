"""torch's switches for TF32, which can be set and read without a GPU."""

import os

import pytest
import torch

from mcore_bridge.verify.float32 import true_float32

BACKENDS = torch.backends
SWITCHES = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul)


def state():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # The newer switches contradict it.
        older = None
    return older, [switch.fp32_precision for switch in SWITCHES], os.environ.get("NVIDIA_TF32_OVERRIDE")


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    ],
)
def test_however_tf32_was_turned_on_it_is_off_and_then_on_again(turn_on):
    with true_float32():  # This one undoes `turn_on`.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "1"
        BACKENDS.cuda.matmul.fp32_precision = "none"
        try:
            turn_on()
            before = state()
            assert before[1][0] == "tf32"
            with true_float32():
                assert state() == ("highest", ["ieee"] * 3, "0") and not BACKENDS.cuda.matmul.allow_tf32
            assert state() == before
        finally:
            BACKENDS.fp32_precision = "none"

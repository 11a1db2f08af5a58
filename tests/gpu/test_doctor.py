"""`mcore-bridge doctor` on a GPU."""

import json
import subprocess
import sys

import pytest
import torch

from tests.gpu.test_check import USUAL, as_in_nvidias_image
from tests.support.torchrun import ROOT


def test_it_passes_where_tf32_is_on():
    command = [sys.executable, "-m", "mcore_bridge", "doctor", "--json"]
    done = subprocess.run(command, cwd=ROOT, env=as_in_nvidias_image(), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["layer_spec"] == USUAL and torch.cuda.get_device_name() in report["nodes"][0]["gpus"][0]
    assert [(trial["passed"], trial["logits"]["layer_spec"]) for trial in report["trials"]] == [(True, USUAL)] * 2
    assert any("TF32" in warning for warning in report["warnings"])
    assert any("cannot use Transformer Engine" in warning for warning in report["warnings"]) == (USUAL == "local")


def spoil_the_engines_experts(monkeypatch):
    import transformer_engine_torch as kernels

    right = kernels.te_general_grouped_gemm

    def wrong(first, transa, second, transb, out, *rest):
        result = right(first, transa, second, transb, out, *rest)
        if transb:  # the weights' gradients
            out[-1].zero_()
        return result

    monkeypatch.setattr(kernels, "te_general_grouped_gemm", wrong)


def spoil_the_local_experts(monkeypatch):
    from mcore_bridge.modeling import experts

    right = experts.grouped_linear

    def wrong(tokens, weight, counts):
        return right(tokens, torch.cat([weight[:-1], weight[-1:].detach()]), counts)

    monkeypatch.setattr(experts, "grouped_linear", wrong)


def test_a_kernel_that_loses_one_experts_gradient_fails_it(cli, monkeypatch):
    (spoil_the_local_experts if USUAL == "local" else spoil_the_engines_experts)(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        outcome = cli("doctor", "--json")
    dense, sparse = outcome.json["trials"]
    assert outcome.code == 1 and dense["passed"] and sparse["logits"]["passed"]
    assert ".experts.11." in sparse["step"]["tensor"] and sparse["step"]["error"] == pytest.approx(1)

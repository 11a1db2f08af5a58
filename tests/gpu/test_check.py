"""The logits check on a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from mcore_bridge.modeling.engine import engine_obstacle
from tests.support import torch_dist
from tests.support.torchrun import ROOT
from tests.verify.test_streamed import TIGHT, nudged

USUAL = "local" if engine_obstacle() else "transformer_engine"
if torch.cuda.is_available():
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Now, since another test may make this process's first product.

AFTER_A_PRODUCT = """
import os, sys, torch
from mcore_bridge.cli.main import main

values = torch.full((512, 512), 1 + 2**-12, device="cuda")
rounds = lambda: not torch.equal(values @ torch.eye(512, device="cuda"), values)
before = rounds()
assert before or torch.cuda.get_device_capability() < (8, 0)
assert main(["verify", *sys.argv[1:], "--logits", "--json"]) == 0
assert rounds() == before and "NVIDIA_TF32_OVERRIDE" not in os.environ
"""


def as_in_nvidias_image():
    """The variables for a process in which TF32 is on."""
    own = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
    return own | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "PRETEND_TF32": "1"}


@pytest.fixture
def layers():
    """The classes of Megatron's and Transformer Engine's modules that ran."""
    seen = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.add(type(module).__name__)):
        yield seen


@pytest.mark.parametrize("variant", ["qwen3", "deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_it_runs_the_usual_spec_whole_and_a_layer_at_a_time(cli, tiny, tmp_path, layers, variant):
    whole = cli.ok("convert", tiny(variant), tmp_path / "mcore", "--test_convert_precision", "--json").json["precision"]
    assert (whole["layer_spec"], whole["device"]) == (USUAL, torch.cuda.get_device_name())
    assert ("TEGroupedMLP" in layers) == (USUAL != "local" and variant != "qwen3")
    streamed = cli.ok("verify", tiny(variant), tmp_path / "mcore", *TIGHT).json
    assert streamed["streamed"] and streamed["layer_spec"] == USUAL


@pytest.mark.parametrize(("variant", "written_for"), [("llama", "local"), ("gemma2", "transformer_engine")])
def test_it_runs_the_local_spec_where_training_would(cli, tiny, mcore, layers, variant, written_for):
    outcome = cli.ok("verify", tiny(variant), mcore(variant, transformer_impl=written_for), "--logits")
    assert "with Megatron's local layer spec" in outcome.out and "TEDotProductAttention" not in layers


def test_a_layer_at_a_time_holds_one_layers_weights(cli, tiny, mcore):
    built, filled = {}, []

    def note(module, _):
        if type(module).__name__ == "TopKRouter":
            matrices = [(n, p) for n, p in built["model"].decoder.layers.named_parameters() if p.dim() > 1]
            filled.append({name.split(".")[0] for name, p in matrices if p.untyped_storage().nbytes() >= p.nbytes})
        elif hasattr(module, "decoder"):
            built["model"] = module

    root = mcore("qwen3_moe")
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        cli.ok("verify", tiny("qwen3_moe"), root, *TIGHT)
    assert filled == [{"0"}, {"1"}, {"2"}, {"3"}]


def test_a_fault_in_one_expert_is_found_at_its_layer(cli, tiny, mcore):
    root = mcore("qwen3_moe")
    torch_dist.edit_tensors(root, lambda t: t["decoder.layers.mlp.experts.experts.linear_fc2.weight"][2, 7].mul_(1.05))
    outcome = cli("verify", tiny("qwen3_moe"), root, *TIGHT)
    assert (outcome.code, outcome.json["first_departure"], outcome.json["router_ties"]) == (1, "layer 2", {})


def test_a_router_tie_is_no_fault(cli, own, tmp_path):
    assert cli.ok("verify", *nudged(cli, own, tmp_path, 2e-5), *TIGHT).json["router_ties"] == {"layer 1": [20]}


def test_the_attention_backend_of_the_callers_model_is_no_obstacle_and_stays(cli, tiny, mcore, monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    monkeypatch.delenv("NVTE_FUSED_ATTN", raising=False)
    cli.ok("verify", tiny("llama"), mcore("llama"), "--logits")
    assert os.environ["NVTE_UNFUSED_ATTN"] == "0" and "NVTE_FUSED_ATTN" not in os.environ


def test_it_is_exact_in_a_process_that_has_used_tf32(tiny, mcore):
    """test_doctor.py has the process whose first product is the check's."""
    command = [sys.executable, "-c", AFTER_A_PRODUCT, tiny("qwen3_moe"), mcore("qwen3_moe")]
    done = subprocess.run(command, cwd=ROOT, env=as_in_nvidias_image(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    too_late = any("NVIDIA_TF32_OVERRIDE=0" in gap for gap in report["not_reached"])
    assert too_late == (USUAL != "local" and torch.cuda.get_device_capability() >= (8, 0))
    assert report["layer_spec"] == ("local" if too_late else USUAL)

"""What a GPU machine's cards and packages decide: NCCL, the layer spec, and the kernel for experts."""

import os

import pytest
import torch
import torch.distributed as dist

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.modeling.engine import engine_obstacle
from mcore_bridge.modeling.ranks import device
from tests.support.models import assert_close, assert_same_bits
from tests.support.torchrun import torchrun

# The pretended GPU takes its count from the second.
ONE_CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0], "PRETEND_GPUS": "1"}


def test_a_bridge_sets_up_nccl_and_the_best_spec(tiny, one_rank):
    (model,) = Bridge.from_pretrained(tiny("qwen3")).build_model()
    assert model.config.transformer_impl == ("local" if engine_obstacle() else "transformer_engine")
    assert {parameter.device for parameter in model.parameters()} == {device()}
    assert "nccl" in dist.get_backend_config()
    values, gathered = torch.arange(4.0, device=device()), torch.zeros(4, device=device())
    dist.all_reduce(values)
    dist.all_to_all_single(gathered, values)
    assert gathered.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("variant", "lack"), [("gemma2", "cap attention scores"), ("olmo2", "do without a norm")])
def test_a_model_beyond_transformer_engine_gets_the_local_spec(tiny, one_rank, variant, lack):
    bridge = Bridge.from_pretrained(tiny(variant))
    assert bridge.build_model()[0].config.transformer_impl == "local"
    with pytest.raises(BridgeError, match=f"Transformer Engine's layers cannot {lack}"):
        bridge.build_model(transformer_impl="transformer_engine")


@pytest.mark.parametrize("keys", ["local", "transformer_engine"])
@pytest.mark.parametrize("variant", ["gpt_oss", "olmo2"])
def test_a_conversion_via_the_model_builds_the_spec_that_it_writes(cli, tiny, tmp_path, monkeypatch, variant, keys):
    from mcore_bridge.live import building

    build, specs = building.build_chunks, []
    monkeypatch.setattr(
        building, "build_chunks", lambda *given: specs.append(given[1].transformer_impl) or build(*given)
    )
    cli.ok("convert", tiny(variant), tmp_path / "mcore", "--via", "model", "--transformer_impl", keys)
    assert specs == ["local" if engine_obstacle() or variant == "olmo2" else keys]
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", tiny(variant))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_torchs_grouped_gemm_has_the_values_and_gradients_of_a_loop(dtype):
    """Some experts get no token, and no count is a multiple of the kernel's alignment."""
    from mcore_bridge.modeling import experts

    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() == (9, 0):
        assert experts._has_kernel(device(), dtype)
    counts, generator = torch.tensor([0, 3, 0, 21, 1, 0]), torch.Generator().manual_seed(0)
    rows, weight, slope = (torch.randn(n, generator=generator).to(dtype) for n in ((25, 64), (6, 48, 64), (25, 48)))
    ours = [tensor.to(device(), copy=True).requires_grad_() for tensor in (rows, weight)]
    plain = [tensor.double().requires_grad_() for tensor in (rows, weight)]
    output = experts.grouped_linear(*ours, counts)
    expected = torch.einsum("ti,toi->to", plain[0], plain[1].repeat_interleave(counts, 0))
    output.backward(slope.to(device()))
    expected.backward(slope.double())
    for actual, wanted in zip((output, *(t.grad for t in ours)), (expected, *(t.grad for t in plain)), strict=True):
        assert_close(actual.cpu().double(), wanted, 1e-2 if dtype == torch.bfloat16 else 2e-3)  # TF32 may be on.


@pytest.mark.slow
def test_two_ranks_on_one_card_are_refused(tiny, tmp_path):
    command = "-m", "mcore_bridge", "convert", tiny("llama"), tmp_path / "mcore", "--via", "model"
    done = torchrun(2, *command, timeout=240, env=ONE_CARD)
    assert done.returncode and "runs 2 ranks on 1 GPU(s)" in done.stderr and "--nproc-per-node 1" in done.stderr
    assert not (tmp_path / "mcore").exists()


@pytest.mark.slow
def test_the_readmes_example_trains_on_one_card(own, tokenizer, tmp_path):
    tokenizer.save_pretrained(source := own("llama"))
    flags = "--model", source, "--output_dir", tmp_path / "tuned", "--steps", 2
    done = torchrun(
        2, "-m", "scripts.finetune_example", *flags, timeout=240, env=ONE_CARD | {"NVIDIA_TF32_OVERRIDE": "0"}
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Rank 1 leaves" in done.stderr and "step 1: loss" in done.stdout and "generated:" in done.stdout

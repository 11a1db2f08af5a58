"""Against the real compressed-tensors and ModelOpt. `.ci/environment quantisers` makes their environment."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mcore_bridge import Bridge, ExportArguments, export
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.live.loading import TensorStore, bits_of, tensor_of
from mcore_bridge.transforms.quantise import Mxfp4Target
from tests.support.models import assert_same_bits, edit_json, edit_tensors, load_model, read_json, read_tensors
from tests.support.strategies import index_of
from tests.support.torchrun import ROOT
from tests.workers.quantisers import COMPRESSED, MODELOPT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("quantisers")]

PYTHON = os.environ.get("QUANTISERS_PYTHON")
# The MLP is wide enough for tables of products, and the attention too narrow.
SIZES = {"num_hidden_layers": 1, "hidden_size": 256, "head_dim": 32, "intermediate_size": 2048}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    if not PYTHON:
        pytest.skip("set QUANTISERS_PYTHON to an interpreter that has compressed-tensors and nvidia-modelopt")
    root = tmp_path_factory.mktemp("quantised")
    shutil.copytree(tiny("llama", **SIZES), root / "plain")
    experts = tiny("deepseek_v3", moe_intermediate_size=64)
    export(ExportArguments(model=experts, output_dir=root / "ours", to_hf=True, quant_method="int4"))
    torch.save(torch.randn(64, 256, generator=torch.Generator().manual_seed(0)), root / "values.pt")
    subprocess.run([PYTHON, ROOT / "tests/workers/quantisers.py", root], check=True, timeout=600)
    return root


@pytest.mark.parametrize("name", [*COMPRESSED, *MODELOPT])
def test_a_release_has_the_bits_that_its_library_gives(cli, made, tmp_path, name):
    expected, stored = torch.load(made / f"{name}.pt"), read_tensors(made / name)
    assert f"{DOWN}.weight_scale" in stored
    report = cli.ok("convert", made / name, tmp_path / "plain", "--to_hf", "--json")
    assert_same_bits(tmp_path / "plain", expected)
    assert "quantization_config" not in read_json(tmp_path / "plain/config.json")
    assert not list((tmp_path / "plain").glob("*quant*"))
    for_serving = [name for name in stored if name.endswith(("input_scale", "k_scale", "v_scale"))]
    assert all(name in report.out for name in for_serving)
    assert len(for_serving) == 9 or name not in ("fp8-tensor", "FP8", "NVFP4")
    store, whole = open_checkpoint(str(made / name)).weights, bits_of(expected[f"{DOWN}.weight"])
    for box in ((range(3, 250), range(37, 2001)), (range(9, 256, 7), range(1, 2048, 3)), (range(5, 6), range(33, 36))):
        assert np.array_equal(store.read(f"{DOWN}.weight", box), whole[index_of(box)])


def test_modelopts_side_file_is_enough(cli, made, tmp_path):
    folder = shutil.copytree(made / "NVFP4", tmp_path / "release")
    edit_json(folder / "config.json", drop=["quantization_config"])
    cli.ok("convert", folder, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "plain")
    assert_same_bits(tmp_path / "plain", torch.load(made / "NVFP4.pt"))
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.pre_quant_scale": torch.rand(2048)}))
    cli.refuses("convert", folder, "--skip", "*pre_quant_scale", saying="pre_quant_scale")


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("int4", "scale"),
        ("int4-asymmetric", "zero_point"),
        ("int4-actorder", "g_idx"),
        ("int4-channel", "shape"),
        ("nvfp4", "global_scale"),
        ("NVFP4", "scale_2"),
    ],
)
def test_no_part_of_a_weight_can_be_skipped(cli, made, name, part):
    cli.refuses("convert", made / name, "--skip", f"{DOWN}.weight_{part}", saying=f"{DOWN}.weight_{part} is missing")


@pytest.mark.parametrize("name", ["int4-actorder", "NVFP4"])
def test_the_bridge_loads_a_release(made, one_rank, name):
    bridge = Bridge.from_pretrained(made / name)
    bridge.load_weights(models := bridge.build_model(), made / name)
    assert_same_bits(dict(bridge.export_weights(models)), torch.load(made / f"{name}.pt"))


def test_transformers_loads_our_int4_through_compressed_tensors(cli, made, tmp_path):
    cli.ok("convert", made / "ours", tmp_path / "plain", "--to_hf")
    served = {name: tensor.float() for name, tensor in torch.load(made / "ours.pt").items()}
    assert_same_bits(served, dict(load_model(tmp_path / "plain").state_dict()))


def test_our_mxfp4_has_the_values_of_modelopts(made):
    store = Mxfp4Target(TensorStore({"w": torch.load(made / "values.pt").T[None].contiguous()}), ["w"])
    ours = convert_moe_packed_tensors(tensor_of(store, "w_blocks"), tensor_of(store, "w_scales"), dtype=torch.float32)
    assert torch.equal(ours[0].T, torch.load(made / "values-mxfp4.pt"))

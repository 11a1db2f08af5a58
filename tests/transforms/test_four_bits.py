"""INT4 and MXFP4 as outputs. `test_quantisers.py` has compressed-tensors read them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.live.loading import TensorStore, tensor_of
from mcore_bridge.transforms.quantise import Int4Target, Mxfp4Target
from tests.support.models import assert_same_bits, edit_json, edit_tensors, load_model, read_json, read_tensors
from tests.support.strategies import boxes_in, index_of
from tests.workers.exports import assert_forms_agree

MODELS = {"int4": ("deepseek_v3", {"moe_intermediate_size": 64}), "mxfp4": ("gpt_oss-square", {})}


@pytest.fixture(params=MODELS)
def release(request, cli, tiny, tmp_path):
    """The method, a plain model, and the same quantised."""
    variant, changes = MODELS[request.param]
    cli.ok(
        "convert", source := tiny(variant, **changes), tmp_path / "coded", "--to_hf", "--quant_method", request.param
    )
    return request.param, source, tmp_path / "coded"


def test_only_the_experts_change_and_a_second_round_changes_nothing(cli, release, tmp_path):
    method, source, coded = release
    cli.ok("convert", coded, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "plain")
    plain = read_tensors(tmp_path / "plain")
    for name, exact in read_tensors(source).items():
        assert torch.equal(plain[name], exact) == (".experts." not in name or name.endswith("bias")), name
        assert (plain[name] - exact).abs().max() <= exact.abs().max() / (13 if method == "int4" else 4.9)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "again", "--quant_method", method)
    cli.ok("convert", tmp_path / "again", tmp_path / "plain-again", "--to_hf")
    assert_same_bits(tmp_path / "plain-again", plain)
    assert cli("verify", coded, tmp_path / "plain").code == 0


@pytest.mark.oracle
def test_an_export_has_the_bits_of_the_files(release, one_rank):
    method, source, coded = release
    bridge = Bridge.from_pretrained(coded)
    bridge.load_weights(models := bridge.build_model(), source)
    assert_same_bits(dict(bridge.export_weights(models, quant_method=method)), coded)
    batches = assert_forms_agree(bridge, models, 1, quant_method=method)
    parts = [batch for batch in batches if batch[0].endswith(("_packed", "_blocks"))]
    assert parts and all(len(batch) == (3 if method == "int4" else 2) for batch in parts)


def test_transformers_loads_our_mxfp4(cli, tiny, tmp_path):
    cli.ok("convert", tiny("gpt_oss-square"), tmp_path / "coded", "--to_hf", "--quant_method", "mxfp4")
    cli.ok("convert", tmp_path / "coded", tmp_path / "plain", "--to_hf")
    served = AutoModelForCausalLM.from_pretrained(tmp_path / "coded", quantization_config=Mxfp4Config(dequantize=True))
    assert_same_bits(dict(served.float().state_dict()), dict(load_model(tmp_path / "plain").state_dict()))


def test_a_scheme_within_the_text_config(cli, tiny, tmp_path):
    source = tiny("qwen3_vl")
    cli.ok("convert", source, folder := tmp_path / "coded", "--to_hf", "--quant_method", "fp8")
    cli.ok("convert", folder, tmp_path / "outside", "--to_hf")
    config = read_json(folder / "config.json")
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_json(folder / "config.json", drop=["quantization_config"], text_config=text)
    cli.ok("convert", folder, tmp_path / "inside", "--to_hf")
    assert_same_bits(tmp_path / "inside", tmp_path / "outside")
    assert "quantization_config" not in (tmp_path / "inside/config.json").read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("largest", range(9))
def test_values_that_came_from_int4_come_back(dtype, largest):
    generator = torch.Generator().manual_seed(largest)
    codes = torch.randint(-largest, min(largest, 7) + 1, (512, 4, 32), generator=generator)
    values = codes.to(dtype) * (1e-4 + 0.01 * torch.rand(512, 4, 1, generator=generator)).to(dtype)
    store = Int4Target(TensorStore({"w": values.flatten(1)}), ["w"])
    written = (tensor_of(store, "w_packed")[..., None] >> torch.arange(0, 32, 4) & 15) - 8
    assert torch.equal(written.reshape(codes.shape).to(dtype) * tensor_of(store, "w_scale")[..., None], values)


def test_values_that_came_from_mxfp4_come_back():
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (8, 64, 2, 16), generator=generator, dtype=torch.uint8)
    blocks &= (0x88 + 0x11 * torch.arange(8, dtype=torch.uint8))[:, None, None, None]  # Each has another largest code.
    values = convert_moe_packed_tensors(blocks, torch.randint(2, 250, (8, 64, 2), generator=generator).byte())
    store = Mxfp4Target(TensorStore({"w": values}), ["w"])
    again = convert_moe_packed_tensors(tensor_of(store, "w_blocks"), tensor_of(store, "w_scales"))
    assert_same_bits({"w": again}, {"w": values})


@given(st.data(), st.sampled_from([(Int4Target, (5, 96)), (Mxfp4Target, (3, 96, 5))]))
def test_any_box_of_an_output(data, case):
    store = case[0](TensorStore({"w": torch.randn(case[1], generator=torch.Generator().manual_seed(0))}), ["w"])
    for name, info in store.tensors.items():
        box = data.draw(boxes_in(info.shape))
        assert np.array_equal(store.read(name, box), store.read(name)[index_of(box)])


@pytest.mark.parametrize(
    ("variant", "method", "saying"),
    [
        ("llama", "int4", "routed experts"),
        ("gpt_oss", "int4", "routed experts"),
        ("qwen3_moe", "int4", "24 inputs, which make no whole groups of 32"),
        ("qwen3_moe", "mxfp4", "stacked and have biases"),
    ],
)
def test_a_model_that_has_no_such_form_is_refused(cli, tiny, one_rank, variant, method, saying):
    cli.refuses("convert", tiny(variant), "--to_hf", "--quant_method", method, saying=saying)
    bridge = Bridge.from_pretrained(tiny(variant))
    bridge.load_weights(models := bridge.build_model(), tiny(variant))
    with pytest.raises(BridgeError, match=saying):
        next(bridge.export_weights(models, quant_method=method))


@pytest.mark.parametrize("method", MODELS)
def test_a_value_that_is_not_finite_is_refused(cli, own, tmp_path, method):
    folder = own(MODELS[method][0], **MODELS[method][1])
    name = next(name for name in read_tensors(folder) if ".experts." in name and not name.endswith("bias"))
    edit_tensors(folder, lambda tensors: tensors[name].view(-1)[5].fill_(torch.nan))
    cli.refuses("convert", folder, tmp_path / "out", "--to_hf", "--quant_method", method, saying=[name, "not finite"])

"""FP8 and MXFP4, against transformers' own dequantisation."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core import parallel_state
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from mcore_bridge import Bridge
from mcore_bridge.architecture.config import Config
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.checkpoints.quantised import fp8_matrices
from mcore_bridge.checkpoints.schemes import fp8, mxfp4
from mcore_bridge.checkpoints.schemes.release import Release
from mcore_bridge.formats.output import ALIGNMENT
from mcore_bridge.live.loading import TensorStore, bits_of
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.dtypes import BFLOAT16, E4M3
from mcore_bridge.transforms.dequantise import Dequantised
from mcore_bridge.transforms.floats import decode
from mcore_bridge.transforms.fp8 import Fp8Target
from tests.support.models import (
    FAMILY_VARIANTS,
    assert_same_bits,
    edit_json,
    edit_tensors,
    load_model,
    maker_of,
    read_json,
    read_tensors,
    tiny_config,
)
from tests.support.strategies import boxes_in, index_of

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 4]}


def plain_store(scheme, tensors, **settings):
    release = Release(TensorStore(tensors), Config(settings, "w"), BFLOAT16, "w")
    return Dequantised(release.stored, dict(scheme.coded_tensors(release)), BFLOAT16)


def random_fp8(shape, block, seed=0):
    generator = torch.Generator().manual_seed(seed)
    grid = (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))
    values = (100 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, 0.001 + 0.002 * torch.rand(grid, generator=generator)


def multiplied(values, scales, block):
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float() * spread[..., : values.shape[-2], : values.shape[-1]]


@pytest.fixture
def fp8_model(own):
    def quantise(tensors):
        for seed, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
            tensors[name], tensors[f"{name}_scale_inv"] = random_fp8(tensors[name].shape, (8, 4), seed)

    folder = own("qwen3_moe")
    edit_tensors(folder, quantise)
    edit_json(folder / "config.json", quantization_config=FP8)
    return folder


def dequantised_by_transformers(folder, dtype, block):
    config = FineGrainedFP8Config(weight_block_size=block, dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=config).state_dict()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_fp8_is_dequantised_as_in_transformers(cli, fp8_model, tmp_path, dtype):
    flags = [] if dtype == "bfloat16" else ["--torch_dtype", dtype]
    cli.ok("convert", fp8_model, tmp_path / "mcore", *flags, "--test_convert_precision")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "plain")
    assert "quantization_config" not in read_json(tmp_path / "plain/config.json")
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict()
    assert_same_bits(dict(ours), dict(dequantised_by_transformers(fp8_model, getattr(torch, dtype), (8, 4))))


@given(st.data(), st.sampled_from([(13, 10), (3, 9, 11), (4, 4)]), st.sampled_from([(4, 4), (5, 3), (128, 128)]))
def test_any_box_of_fp8_with_partial_blocks(data, shape, block):
    values, scales = random_fp8(shape, block)
    store = plain_store(fp8, {"w": values, "w_scale_inv": scales}, weight_block_size=block)
    box = data.draw(boxes_in(shape))
    assert np.array_equal(store.read("w", box), bits_of(multiplied(values, scales, block).bfloat16())[index_of(box)])


def powers_of_two(shape, seed):
    bits = torch.randint(112, 122, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    return bits.view(torch.float8_e8m0fnu)


def as_devstral(name, shape, seed):
    values, scales = random_fp8(shape, shape, seed)
    scales = scales.reshape(()).bfloat16()
    return {"weight": values, "weight_scale_inv": scales, "activation_scale": scales * 2}


def by_row(name, shape, seed):
    return dict(zip(("weight", "weight_scale_inv"), random_fp8(shape, (1, shape[1]), seed), strict=True))


def as_mxfp8(name, shape, seed):
    values, scales = random_fp8(shape, (1, 32), seed)
    return {"weight": values, "weight_scale_inv": powers_of_two(scales.shape, seed).view(torch.uint8)}


def as_deepseek_v4(name, shape, seed):
    if ".experts." in name:
        codes = random_mxfp4(1, shape[0], shape[1] // 32, seed)[0].reshape(shape[0], -1).view(torch.int8)
        return {"weight": codes, "scale": powers_of_two((shape[0], shape[1] // 32), seed)}
    values, scales = random_fp8(shape, (8, 4), seed)
    return {"weight": values, "scale": powers_of_two(scales.shape, seed)}


@pytest.mark.parametrize(
    ("parts_of", "settings"),
    [
        (as_devstral, {"activation_scheme": "static", "weight_block_size": None}),
        (by_row, {"weight_block_size": None}),
        (as_mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
        (as_deepseek_v4, {"scale_fmt": "ue8m0"}),
    ],
)
def test_the_other_kinds_of_fp8_are_dequantised_as_in_transformers(cli, own, tmp_path, parts_of, settings):
    folder = own("qwen3_moe", moe_intermediate_size=64, head_dim=16, num_hidden_layers=1)
    expected = read_tensors(folder)

    def quantise(tensors):
        for seed, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
            parts = parts_of(name, tensors[name].shape, seed)
            tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
            expected[name] = Fp8Dequantize(None)._dequantize_one(*list(parts.values())[:2], torch.bfloat16)

    edit_tensors(folder, quantise)
    edit_json(folder / "config.json", quantization_config=FP8 | settings, expert_dtype="fp4")
    said = cli.ok("convert", folder, tmp_path / "mcore")
    assert ("activation_scale" in said.out + said.err) == (parts_of is as_devstral)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "plain")
    assert_same_bits(tmp_path / "plain", expected)
    assert "expert_dtype" not in read_json(tmp_path / "plain/config.json")


@pytest.mark.parametrize(
    ("parts_of", "name"), [(as_devstral, ""), (by_row, ""), (as_deepseek_v4, ""), (as_deepseek_v4, ".experts.")]
)
def test_boxes_large_enough_for_a_table_of_products(parts_of, name):
    parts = parts_of(name, (264, 2048), 0)
    block = [8, 4] if parts_of is as_deepseek_v4 else None
    store = plain_store(fp8, {f"w.{part}": tensor for part, tensor in parts.items()}, weight_block_size=block)
    expected = bits_of(Fp8Dequantize(None)._dequantize_one(*list(parts.values())[:2], torch.bfloat16))
    for box in ((range(264), range(2048)), (range(3, 260, 2), range(37, 2001)), (range(264), range(1, 2048, 3))):
        assert np.array_equal(store.read("w.weight", box), expected[index_of(box)])


def test_a_large_matrix_with_partial_blocks_of_the_default_size():
    values, scales = random_fp8((1100, 2100), (128, 128))
    store = plain_store(fp8, {"w": values, "w_scale_inv": scales})
    assert np.array_equal(store.read("w"), bits_of(multiplied(values, scales, (128, 128)).bfloat16()))


def random_mxfp4(experts, rows, groups, seed=0):
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randint(256, (experts, rows, groups, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(120, 125, (experts, rows, groups), generator=generator, dtype=torch.uint8)


@given(st.data())
def test_any_box_of_square_mxfp4(data):
    blocks, scales = random_mxfp4(3, 64, 2)
    store = plain_store(mxfp4, {"w_blocks": blocks, "w_scales": scales})
    box = data.draw(boxes_in((3, 64, 64)))
    assert np.array_equal(store.read("w", box), bits_of(convert_moe_packed_tensors(blocks, scales))[index_of(box)])


@pytest.mark.oracle
def test_a_gpt_oss_in_mxfp4_with_square_experts(cli, own, tmp_path):
    folder = own("gpt_oss-square")
    expected = read_tensors(folder)

    def quantise(tensors):
        for seed, name in enumerate([name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks, scales = random_mxfp4(experts, outputs, inputs // 32, seed)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = blocks, scales
            expected[name] = convert_moe_packed_tensors(blocks, scales)

    edit_tensors(folder, quantise)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert any(name.endswith("_blocks") for name in read_tensors(folder))
    cli.ok("convert", folder, tmp_path / "mcore", "--test_convert_precision")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "plain")
    assert_same_bits(read_tensors(tmp_path / "plain"), expected)


@pytest.mark.parametrize(
    ("config", "dropped", "named"),
    [
        ({"weight_block_size": [4, 4]}, None, "in blocks of [4, 4]"),
        ({"weight_block_size": None}, None, "where [1, 1] in"),
        ({"weight_block_size": [8]}, None, "weight_block_size"),
        ({"fmt": "e5m2"}, None, "with the fmt e5m2"),
        ({"quant_method": "gptq"}, None, "gptq"),
        ({}, "model.layers.1.self_attn.o_proj.weight_scale_inv", "o_proj.weight_scale_inv is missing"),
    ],
)
def test_other_schemes_and_wrong_scales_are_named(cli, fp8_model, config, dropped, named):
    edit_json(fp8_model / "config.json", quantization_config=FP8 | config)
    edit_tensors(fp8_model, lambda tensors: tensors.pop(dropped, None))
    cli.refuses("convert", fp8_model, saying=named)


def test_an_fp8_export_is_close_to_its_source_in_transformers(cli, tiny, tmp_path):
    source = tiny("qwen3_moe", hidden_size=256, head_dim=64, moe_intermediate_size=128, num_hidden_layers=1)
    cli.ok("convert", source, tmp_path / "fp8", "--to_hf", "--quant_method", "fp8")
    config = read_json(tmp_path / "fp8/config.json")["quantization_config"]
    assert config["weight_block_size"] == [128, 128] and "model.layers.0.mlp.gate" in config["modules_to_not_convert"]
    served = dequantised_by_transformers(tmp_path / "fp8", torch.float32, (128, 128))
    for name, exact in load_model(source).state_dict().items():
        assert torch.equal(served[name], exact) == ("proj" not in name), name
        torch.testing.assert_close(served[name], exact, rtol=2**-4, atol=1e-5)  # e4m3 has three bits after the point


@pytest.mark.oracle
def test_export_weights_gives_the_bits_of_the_files_with_partial_blocks(cli, tiny, tmp_path):
    source = tiny("llama", hidden_size=200, intermediate_size=2200, num_hidden_layers=1)
    cli.ok("convert", source, tmp_path / "fp8", "--to_hf", "--quant_method", "fp8")
    written, name = read_tensors(tmp_path / "fp8"), "model.layers.0.mlp.down_proj.weight"
    restored = multiplied(written[name], written[f"{name}_scale_inv"], (128, 128))
    torch.testing.assert_close(restored, read_tensors(source)[name].float(), rtol=2**-4, atol=1e-5)
    bridge = Bridge.from_pretrained(tmp_path / "fp8")
    try:
        models = bridge.build_model()
        bridge.load_weights(models, source)
        assert_same_bits(dict(bridge.export_weights(models, quant_method="fp8")), written)
        bridge.load_weights(models, tmp_path / "fp8")
        assert torch.equal(dict(bridge.export_weights(models))[name], restored.bfloat16())
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def test_a_vision_tower_is_not_quantised(cli, tiny, tmp_path):
    cli.ok("convert", tiny("qwen3_vl"), tmp_path / "fp8", "--to_hf", "--quant_method", "fp8")
    scales = [name for name in read_tensors(tmp_path / "fp8") if name.endswith("scale_inv")]
    assert scales and all(".language_model." in name for name in scales)


@pytest.mark.parametrize("variant", [variant for variant in FAMILY_VARIANTS if variant != "gpt2"])
def test_transformers_expects_fp8_in_just_the_modules_that_have_it(variant):
    """It finds experts by the name of their module, as vLLM and SGLang do."""
    config = tiny_config(variant)
    model = Description(config.to_dict(), variant).model
    chosen, others = fp8_matrices(model)
    if hasattr(config, "mlp_hidden_act"):  # transformers' FP8 experts look only for the usual name.
        config.hidden_act = config.mlp_hidden_act
    with torch.device("meta"):
        served = maker_of(variant).build(
            config, AutoModelForImageTextToText if model.arch.tower else AutoModelForCausalLM
        )
    scheme = FineGrainedFP8Config(weight_block_size=(2, 2), modules_to_not_convert=others)
    FineGrainedFP8HfQuantizer(scheme, pre_quantized=True)._process_model_before_weight_loading(served)
    expected = {name.rpartition(".")[0] for name, _ in served.named_parameters() if name.endswith("_scale_inv")}
    ours = {Sites(model).in_memory(name).removesuffix(".weight") for name in chosen}
    assert set(map(model.family.published, expected)) == set(map(model.family.published, ours))


def test_partial_blocks_get_a_warning(cli, tiny, tmp_path):
    for size, warns in ((256, False), (200, True)):
        flags = "--to_hf", "--quant_method", "fp8", "--json"
        result = cli.ok("convert", tiny("llama", intermediate_size=size), tmp_path / str(size), *flags).json
        assert any("partial" in warning for warning in result["warnings"]) == warns


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_reads_each_value_once_and_rounds_as_torch(cli, own, tmp_path, monkeypatch, dtype):
    """The matrices are wide, so that blocks and segments cut through their bands."""
    source = own("llama", dtype=dtype, num_hidden_layers=1, hidden_size=296, intermediate_size=20_003)
    edit_tensors(source, lambda own: own["model.layers.0.mlp.down_proj.weight"].mul_(torch.logspace(-41, 1, 20_003)))
    sizes, preadv = [], os.preadv
    monkeypatch.setattr("mcore_bridge.formats.output.SEGMENT_BYTES", 32 * ALIGNMENT)
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(count := preadv(*args)) or count)
    cli.ok("convert", source, tmp_path / "fp8", "--quant_method", "fp8")
    plain, written = read_tensors(source), read_tensors(tmp_path / "fp8")
    assert sum(sizes) == sum(tensor.nbytes for tensor in plain.values()) and len(sizes) < 40
    for key in (key for key in plain if key.endswith("_proj.weight")):
        rows, columns = plain[key].shape
        padded = torch.nn.functional.pad(plain[key].float(), (0, -columns % 128, 0, -rows % 128))
        largest = padded.abs().unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3))
        scales = torch.where(largest / 448 > 0, largest / 448, 1)
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        codes = (plain[key].float() / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(written[f"{key}_scale_inv"], scales)
        assert torch.equal(written[key].view(torch.uint8), codes.view(torch.uint8))


def test_the_tables_of_fp8_codes_are_torchs_for_every_bfloat16():
    """Each block holds its largest value, and the 8,191 values, in either sign, that lie next below it."""
    peaks = torch.tensor([*range(0x3F80, 0x4000), *range(1, 0x7F80, 61), 0x7F7F])
    below = (peaks[:, None] - torch.arange(128 * 64)).clamp_min(0).short().view(torch.bfloat16)
    for blocks in torch.cat([below, -below], 1).view(-1, 128, 128).split(32):
        store = Fp8Target(TensorStore({"w": blocks.flatten(0, 1)}), ["w"])
        scales = blocks.float().abs().amax((1, 2), keepdim=True) / 448
        codes = (blocks.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        assert (store.read("w") == codes.flatten(0, 1).numpy()).all()
    every = torch.arange(256, dtype=torch.uint8)
    assert str(decode(every.numpy(), E4M3).tolist()) == str(every.view(torch.float8_e4m3fn).float().tolist())

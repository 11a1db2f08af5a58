"""Which scheme holds for which tensors, and the schemes that cannot be read."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.formats.huggingface.quantisation import is_readable, split_scheme
from tests.support.models import assert_same_bits, edit_json, edit_tensors, read_json, read_tensors

MODULE = "model.layers.1.mlp.up_proj"
# The config's settings, the side file, and the tensors in the place of one weight.
SCHEMES = {
    "modelopt": (None, "hf_quant_config.json", {"weight": torch.float8_e4m3fn, "weight_scale": torch.float32}),
    "compressed-tensors": (True, None, {"weight_packed": torch.int32, "weight_scale": torch.float32}),
    "gptq": (True, "quantize_config.json", {"qweight": torch.int32, "g_idx": torch.int32, "scales": torch.float16}),
    "awq": (True, "quant_config.json", {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}),
    "bitsandbytes": (True, None, {"weight": torch.bfloat16, "weight.absmax": torch.float32}),
}


@pytest.fixture(params=SCHEMES)
def release(request, own):
    """A folder, and its scheme's name."""
    folder, (in_config, side_file, parts) = own("llama"), SCHEMES[request.param]
    if in_config:
        edit_json(folder / "config.json", quantization_config={"quant_method": request.param})
    if side_file:
        (folder / side_file).write_text("{}")

    def quantise(tensors):
        weight = tensors.pop(f"{MODULE}.weight")
        tensors |= {f"{MODULE}.{part}": weight.to(dtype, copy=True) for part, dtype in parts.items()}

    edit_tensors(folder, quantise)
    return folder, request.param


def test_a_scheme_that_cannot_be_read_is_named_whatever_is_skipped(cli, release, tiny, tmp_path):
    folder, name = release
    torch.save(read_tensors(folder), state := tmp_path / "state.pt")
    for flags in ((), ("--skip", "*scale*", "*absmax")):
        assert "--skip" not in cli.refuses("convert", folder, *flags, saying=f"quantised ({name})").err
        cli.refuses("convert", folder, "--model", tiny("llama"), *flags, saying=f"quantised ({name})")
        assert name in cli.refuses("convert", state, "--model", tiny("llama"), *flags, saying="quantised").err.lower()


def test_such_a_release_lends_its_config_but_no_weights(cli, release, mcore, tiny, tmp_path):
    (folder, name), plain = release, read_tensors(tiny("llama"))
    torch.save(plain, tmp_path / "state.pt")
    for number, source in enumerate((mcore("llama"), tmp_path / "state.pt", tiny("llama"))):
        cli.ok("convert", source, out := tmp_path / str(number), "--to_hf", "--model", folder)
        assert_same_bits(out, plain)
        assert "quantization_config" not in read_json(out / "config.json") and not list(out.glob("*quant*"))
    assert "quantization_config" not in Bridge.from_pretrained(folder)._subject.description.config
    torch.save({"lm_head.weight": plain["lm_head.weight"]}, tmp_path / "state.pt")
    cli.refuses("convert", tmp_path / "state.pt", "--model", folder, saying=f"quantised ({name})")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_codes_without_their_scales_are_refused(cli, own, dtype):
    folder, name = own("llama"), f"{MODULE}.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].to(dtype)}))
    cli.refuses("convert", folder, saying=["scales are missing", name])


def test_a_quantised_megatron_checkpoint_is_refused(cli, tiny, tmp_path):
    name = "decoder.layers.mlp.linear_fc2.weight"
    tensors = {name: torch.ones(4, 32, 56).to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(4)}
    dcp.save(tensors, checkpoint_id=(folder := tmp_path / "iter_0000001"), no_dist=True)
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    cli.refuses("convert", folder, "--model", tiny("llama"), "--skip", "*_scale", saying=["quantised", "ModelOpt"])


@pytest.fixture
def fp8(cli, tiny, tmp_path):
    """A release in FP8, and its weights dequantised."""
    cli.ok("convert", tiny("llama"), tmp_path / "fp8", "--to_hf", "--quant_method", "fp8")
    cli.ok("convert", tmp_path / "fp8", tmp_path / "plain", "--to_hf")
    return tmp_path / "fp8", read_tensors(tmp_path / "plain")


def test_the_sources_own_scheme_holds_in_any_container(cli, fp8, tiny, tmp_path):
    folder, expected = fp8
    cli.ok("convert", folder, tmp_path / "a", "--to_hf", "--model", tiny("llama"))
    assert_same_bits(tmp_path / "a", expected)
    (tmp_path / "bin").mkdir()
    torch.save({f"module.{n}": t for n, t in read_tensors(folder).items()}, tmp_path / "bin/pytorch_model.bin")
    cli.ok("convert", tmp_path / "bin", tmp_path / "b", "--model", folder)
    assert_same_bits(tmp_path / "b", expected)


def test_every_published_scheme_can_be_read(cli, fp8, fixtures, tmp_path):
    (folder, expected), seen = fp8, set()
    for path in sorted((fixtures.parent / "configs").glob("*.json")):
        config, scheme = split_scheme(read_json(path))
        assert "quant_method" not in json.dumps(config) and (scheme is None or is_readable(scheme)), path
        if scheme and scheme.get("weight_block_size"):
            edit_json(folder / "config.json", quantization_config=scheme)
            cli.ok("convert", folder, tmp_path / "out", "--to_hf")
            assert_same_bits(tmp_path / "out", expected)
            shutil.rmtree(tmp_path / "out")
            seen.add(scheme["fmt"])
    assert {"e4m3", "float8_e4m3fn"} <= seen


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"format": "marlin-24"}}}, "format marlin-24"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo W4A16_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}}, "NVFP4_SVD"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named_even_beside_plain_weights(cli, own, scheme, named):
    edit_json((folder := own("llama")) / "config.json", quantization_config=scheme)
    cli.refuses("convert", folder, saying=named)


def test_the_bridge_loads_no_such_weights(own, one_rank):
    folder = own("llama")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    bridge = Bridge.from_pretrained(folder)
    with pytest.raises(BridgeError, match="awq"):
        bridge.load_weights(bridge.build_model(), folder)

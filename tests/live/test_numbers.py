"""Files and live models round, overflow and quantise alike, on the values where two casts could differ."""

import re

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from mcore_bridge import Bridge, BridgeError, ExportArguments, export
from mcore_bridge.live.loading import TensorStore
from mcore_bridge.mapping.dtypes import FLOAT16
from mcore_bridge.mapping.offsets import OffsetStore
from tests.support.adapters import edit_adapter, save_adapter
from tests.support.models import assert_same_bits, edit_tensors, read_tensors

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("one_rank")]

MATRIX, NORM = "model.layers.1.self_attn.k_proj.weight", "model.layers.0.linear_attn.norm.weight"
FACTOR = "base_model.model.model.layers.1.self_attn.k_proj.lora_{}.weight"
# For each dtype the least float32 that overflows: half a step above its largest number.
TOO_LARGE = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119}


def extremes(dtype):
    """The largest that fit, subnormals, ties between even and odd, and what is not finite to begin with."""
    info = torch.finfo(getattr(torch, dtype))
    least = info.smallest_normal * info.eps
    below = torch.tensor(TOO_LARGE[dtype]).nextafter(torch.zeros(())).item()
    ties = [least / 2, 1.5 * least, 1 + info.eps / 2, 1 + 1.5 * info.eps]
    values = torch.tensor([info.max, below, least, 0.51 * least, 1e-45, 0.0, *ties, torch.inf, torch.nan])
    return torch.cat([values, -values])


def plant(folder, values, name=MATRIX, edit=edit_tensors):
    values = torch.as_tensor(values).view(-1)
    edit(folder, lambda tensors: tensors[name].view(-1)[: len(values)].copy_(values))
    return folder


def loaded(folder, dtype=None):
    bridge = Bridge.from_pretrained(folder, torch_dtype=dtype)
    models = bridge.build_model(perform_initialization=False)
    bridge.load_weights(models, folder)
    return bridge, models


def converted(folder, **options):
    out = folder.with_name("converted")
    export(ExportArguments(model=folder, to_hf=True, output_dir=out, **options))
    return read_tensors(out)


def refusal(work):
    with pytest.raises(BridgeError) as caught:
        work()
    return str(caught.value)


def assert_same_numbers(actual, expected):
    """Bit for bit, but for the payload of a NaN, which torch does not keep."""
    sides = (actual, expected)
    assert_same_bits(*({n: t.masked_fill(t.isnan(), torch.nan) for n, t in side.items()} for side in sides))


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("float32", "float16"), ("float32", "bfloat16"), ("bfloat16", "float16"), ("float16", "bfloat16")],
)
def test_extreme_values_round_alike(own, tmp_path, stored, wanted):
    values = extremes(wanted).to(getattr(torch, stored))
    values[values.isfinite() & (values.float().abs() >= TOO_LARGE[wanted])] = 65280
    folder = plant(own("llama", dtype=getattr(torch, stored)), values)
    expected = converted(folder, torch_dtype=wanted)
    assert_same_numbers(expected, {n: t.to(getattr(torch, wanted)) for n, t in read_tensors(folder).items()})
    bridge, models = loaded(folder, wanted)
    assert_same_numbers(dict(bridge.export_weights(models)), expected)
    bridge, models = loaded(folder)
    assert_same_numbers(dict(bridge.export_weights(models, dtype=wanted)), expected)
    bridge.save_weights(models, tmp_path / "saved", dtype=wanted)
    assert_same_numbers(read_tensors(tmp_path / "saved"), expected)


@pytest.mark.parametrize(
    ("stored", "wanted", "values"),
    [
        (torch.float32, "float16", [65520.0]),
        (torch.float32, "float16", [torch.nan, torch.inf, -65520.0]),
        (torch.float32, "bfloat16", [-TOO_LARGE["bfloat16"]]),
        (torch.bfloat16, "float16", [65536.0]),
    ],
    ids=str,
)
def test_an_overflow_is_refused_in_the_same_words(own, tmp_path, stored, wanted, values):
    folder = plant(own("llama", dtype=stored), values)
    message = refusal(lambda: converted(folder, torch_dtype=wanted))
    assert message.startswith(f"{MATRIX} holds {values[-1]:g}, which is too large for {wanted}")
    assert re.match(f"{re.escape(message)} .*partly filled", refusal(lambda: loaded(folder, wanted)))
    bridge, models = loaded(folder)
    assert refusal(lambda: next(bridge.export_weights(models, dtype=wanted))) == message
    assert refusal(lambda: next(bridge.export_weights(models, dtype=wanted, rank0_only=True))) == message
    assert refusal(lambda: next(bridge.export_weights(models, dtype=wanted, quant_method="fp8"))) == message
    assert refusal(lambda: bridge.save_weights(models, tmp_path / "saved", dtype=wanted)) == message
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def test_what_a_cast_passes_by_cannot_overflow(own):
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    folder = plant(own("glm4_moe"), 1e6, bias)
    bridge, models = loaded(folder)
    models[0].embedding.word_embeddings.weight.data[-1] = 1e6  # padding
    assert_same_bits(dict(bridge.export_weights(models, dtype="float16")), converted(folder, torch_dtype="float16"))


def test_an_offset_does_not_overflow_in_silence():
    stored = TensorStore({"norm": torch.tensor([1.0, 65519.0])})
    with pytest.raises(BridgeError, match="norm holds 65520, which is too large for float16"):
        OffsetStore(stored, {"norm": 1.0}, {"norm": FLOAT16}).read("norm")


def test_a_norm_that_is_stored_less_one_overflows_as_any_other(own):
    folder = plant(own("qwen3_next", dtype=torch.float32), 65520.0, NORM)
    bridge, models = loaded(folder)
    message = refusal(lambda: converted(folder, torch_dtype="float16"))
    assert refusal(lambda: next(bridge.export_weights(models, dtype="float16"))) == message


def test_fp8_blocks_of_extreme_values(own):
    folder = own("llama", dtype=torch.float32, intermediate_size=700)

    def edit(tensors):
        blocks = tensors["model.layers.0.mlp.up_proj.weight"].split(128)
        for block, factor in zip(blocks, (0, 1e-44, 1e-40, 1e38), strict=False):
            block *= factor
        blocks[3][0, 0] = torch.finfo(torch.float32).max
        blocks[4][0, :8] = torch.tensor([448, -448, 17, 19, 2.0**-10, 3 * 2.0**-10, 432, -0.0])  # ties, at scale 1

    edit_tensors(folder, edit)
    expected = converted(folder, quant_method="fp8")
    assert all(tensor.float().isfinite().all() for tensor in expected.values())
    assert (expected["model.layers.0.mlp.up_proj.weight_scale_inv"] > 0).all()
    bridge, models = loaded(folder)
    assert_same_bits(dict(bridge.export_weights(models, quant_method="fp8")), expected)


@pytest.mark.parametrize(("variant", "value"), [("llama", torch.inf), ("llama", torch.nan), ("gpt2", None)])
def test_what_fp8_cannot_hold_is_refused_in_the_same_words(own, variant, value):
    folder = plant(own(variant), value) if value else own(variant)
    bridge, models = loaded(folder)
    message = refusal(lambda: converted(folder, quant_method="fp8"))
    assert refusal(lambda: next(bridge.export_weights(models, quant_method="fp8"))) == message


def adapted(folder, a, b):
    """The adapter adds `a * b` to the first element of one matrix. Its products are exact in float32."""
    settings = {"r": 2, "lora_alpha": 2, "target_modules": ["k_proj"]}
    adapter = save_adapter(folder.with_name("adapter"), folder, **settings)
    edit_adapter(adapter, lambda tensors: [tensor.mul_(64).round_().div_(64) for tensor in tensors.values()])
    for factor, value in (("A", a), ("B", [b, 0.0])):
        plant(adapter, value, FACTOR.format(factor), edit_adapter)
    bridge, models = loaded(folder)
    bridge.add_lora(models, LoraConfig(**settings))
    return bridge, models, adapter


def test_a_merge_is_rounded_once_and_may_overflow(own, tmp_path):
    folder = plant(own("llama", dtype=torch.float16), 65000.0)
    bridge, models, adapter = adapted(folder, 32.0, 32.0)
    bridge.load_weights(models, adapter, peft_format=True)
    message = refusal(lambda: converted(folder, adapters=[adapter], merge_lora=True))
    assert "too large for float16" in message
    assert refusal(lambda: next(bridge.export_weights(models))) == message
    assert refusal(lambda: bridge.save_weights(models, tmp_path / "saved")) == message
    expected = converted(folder, adapters=[adapter], merge_lora=True, torch_dtype="float32")
    assert_same_bits(dict(bridge.export_weights(models, dtype="float32")), expected)


def test_an_adapter_that_overflows_is_not_loaded(own):
    bridge, models, adapter = adapted(own("llama", dtype=torch.float16), 7e4, 1.0)
    with pytest.raises(BridgeError, match=r"holds 70000, which is too large for float16.*partly filled"):
        bridge.load_weights(models, adapter, peft_format=True)


def test_an_adapter_that_overflows_is_not_exported(own):
    bridge, models, adapter = adapted(own("llama", dtype=torch.float32), 7e4, 1.0)
    bridge.load_weights(models, adapter, peft_format=True)
    with pytest.raises(BridgeError, match=f"{FACTOR.format('A')} holds 70000, which is too large for float16"):
        next(bridge.export_weights(models, peft_format=True, dtype="float16"))
    exported = dict(bridge.export_weights(models, peft_format=True))
    assert_same_bits(exported, load_file(adapter / "adapter_model.safetensors"))

"""NaN and Inf are reported by name."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from mcore_bridge import Bridge
from mcore_bridge.live.loading import bits_of
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.transforms.finite import not_finite_in
from tests.support.adapters import ATTENTION, save_adapter
from tests.support.models import edit_tensors

BROKEN = {"model.layers.1.self_attn.k_proj.weight": "NaN", "model.layers.3.mlp.experts.11.up_proj.weight": "Inf"}


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if dtype.is_float])
def test_every_kind_of_value_is_judged_as_torch_does(name):
    dtype, width = DTYPES[name], 8 * DTYPES[name].itemsize
    tops = np.arange(1 << min(width, 12), dtype=dtype.carrier) << max(width - 12, 0)
    bits = np.concatenate([tops, tops | 1])
    values = torch.from_numpy(bits.view(f"i{dtype.itemsize}")).view(getattr(torch, name)).double()
    finite = bits[values.isfinite().numpy()]
    assert not_finite_in(finite, dtype) == not_finite_in(finite[::3], dtype) == set()
    for at in (~values.isfinite()).nonzero().flatten().tolist():
        assert not_finite_in(np.append(finite, bits[at]), dtype) == {"NaN" if values[at].isnan() else "Inf"}


def test_the_end_of_a_large_block_and_integers():
    values = torch.ones(3_000_000, dtype=torch.bfloat16)
    values[0], values[-1] = -torch.inf, torch.nan
    assert not_finite_in(bits_of(values), DTYPES["bfloat16"]) == {"NaN", "Inf"}
    assert not not_finite_in(bits_of(values), DTYPES["int16"])


@pytest.fixture
def diverged(own):
    def spoil(tensors):
        for name, value in zip(BROKEN, (torch.nan, -torch.inf), strict=True):
            tensors[name][-1, -1] = value

    edit_tensors(folder := own("qwen3_moe"), spoil)
    return folder


def test_every_command_names_them(cli, tiny, diverged, tmp_path):
    sound, mcore = tiny("qwen3_moe"), tmp_path / "mcore"
    for words in (
        ("convert", diverged, mcore),
        ("convert", mcore),
        ("average", sound, mcore, "--output_dir", tmp_path / "m"),
    ):
        result = cli.ok(*words, "--json").json
        assert result["not_finite"] == BROKEN and "k_proj.weight (NaN)" in result["warnings"][-1]
    assert cli.ok("verify", mcore, "--json").json["not_finite"] == {"first": BROKEN}
    assert cli.ok("verify", diverged, mcore).out.count("in 2 tensors") == 2
    for command in (["verify"], ["verify", "--logits"], ["diff"]):
        assert cli(*command, sound, mcore, "--json").json["not_finite"] == {"first": {}, "second": BROKEN}
    assert cli.ok("convert", sound, tmp_path / "sound", "--json").json["not_finite"] == {}


def test_those_of_an_adapter(cli, tiny, tmp_path):
    file = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=ATTENTION) / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors[name := next(iter(tensors))][0, 0] = torch.nan
    save_file(tensors, file)
    assert name in cli.ok("convert", file.parent, tmp_path / "alone", "--to_hf", "--merge_lora=false").out
    assert name in cli.ok("verify", tmp_path / "alone").out


def test_every_live_save_warns(tiny, diverged, tmp_path, one_rank):
    bridge = Bridge.from_pretrained(diverged)
    bridge.load_weights(models := bridge.build_model(), diverged)
    saves = (bridge.save_weights, {}), (bridge.save_checkpoint, {}), (bridge.save_checkpoint, {"iteration": 1})
    for number, (save, options) in enumerate(saves):
        with pytest.warns(UserWarning, match=r"in 2 tensors: {} \(NaN\), {} \(Inf\)".format(*BROKEN)):
            save(models, tmp_path / str(number), **options)
    bridge.load_weights(models, tiny("qwen3_moe"))
    bridge.add_lora(models, peft.LoraConfig(r=2, target_modules=["o_proj"]))
    next(parameter for parameter in models[0].parameters() if parameter.requires_grad).data.fill_(torch.inf)
    with pytest.warns(UserWarning, match=r"in 1 tensor: .*layers\.0.* \(Inf\)"):
        bridge.save_weights(models, tmp_path / "lora", peft_format=True)

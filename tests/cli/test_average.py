"""`average`, against plain torch."""

import shutil

import pytest
import torch

from mcore_bridge.errors import BridgeError
from mcore_bridge.live.loading import TensorStore
from mcore_bridge.transforms.average import Averaged, Term
from tests.support.adapters import ATTENTION, save_adapter, with_adapter
from tests.support.models import assert_same_bits, edit_json, edit_tensors, read_json, read_tensors
from tests.support.runs import save_tokenizer


@pytest.fixture
def models(tiny, tmp_path):
    """`models(variant)` are three with other values."""

    def make(variant, **changes):
        folders = [shutil.copytree(tiny(variant, **changes), tmp_path / name) for name in "abc"]
        for seed, folder in enumerate(folders):
            generator = torch.Generator().manual_seed(seed)
            edit_tensors(
                folder, lambda own, g=generator: [t.add_(torch.randn(t.shape, generator=g)) for t in own.values()]
            )
        return folders

    return make


def mean_of(tensors, weights, dtype):
    return {
        name: (sum(w * own[name].float() for own, w in zip(tensors, weights, strict=True)) / sum(weights)).to(dtype)
        for name in tensors[0]
    }


@pytest.mark.parametrize(
    ("weights", "flags", "dtype"),
    [
        ([], [], torch.bfloat16),
        ([0.2, 0.5, 0.3], ["--to_mcore"], torch.bfloat16),
        ([3, -1, 0], ["--torch_dtype", "float16"], torch.float16),
        ([1, 2, 4], ["--to_mcore", "--torch_dtype", "float32"], torch.float32),
    ],
)
def test_it_is_summed_in_float32_and_rounded_once(cli, models, tmp_path, weights, flags, dtype):
    a, b, c = models("qwen3_moe", vocab_size=20_003)
    cli.ok("convert", b, tmp_path / "b-mcore")
    given = ["--weights", *weights] if weights else []
    cli.ok("average", a, tmp_path / "b-mcore", c, *given, "--output_dir", tmp_path / "mean", *flags)
    cli.ok("convert", tmp_path / "mean", tmp_path / "hf", "--to_hf")
    assert_same_bits(tmp_path / "hf", mean_of(list(map(read_tensors, (a, b, c))), weights or [1, 1, 1], dtype))
    assert read_json(tmp_path / "hf/config.json")["dtype"] == str(dtype).removeprefix("torch.")
    assert len(read_json(tmp_path / "mean/mcore_bridge_manifest.json")["options"]["averaged"]) == 3


def test_adapters_are_merged_without_rounding_first(cli, tiny, tmp_path):
    adapters = [save_adapter(tmp_path / str(n), tiny("llama"), seed=n, target_modules=ATTENTION) for n in range(2)]
    assert f"{adapters[1]} (0.5)" in cli.ok("average", *adapters, "--output_dir", tmp_path / "mean").out
    merged = [with_adapter(tiny("llama"), adapter).merge_and_unload().state_dict() for adapter in adapters]
    expected, actual = mean_of(merged, [1, 1], torch.bfloat16), read_tensors(tmp_path / "mean")
    # A product's last place depends on the order of its sum, which may tip a rare value.
    assert actual.keys() == expected.keys() and sum((actual[n] != expected[n]).sum() for n in actual) < 5


def test_what_cannot_be_averaged_is_refused(cli, tiny, models, tmp_path):
    (a, b, c), out = models("llama"), ("--output_dir", tmp_path / "out")
    cli.refuses("average", a, tiny("qwen3"), *out, saying="a qwen3 model")
    cli.refuses("average", a, tiny("llama", intermediate_size=64), *out, saying="one architecture")
    cli.refuses("average", a, tiny("llama", tie_word_embeddings=True), *out, saying="has lm_head.weight")
    cli.refuses("average", a, tiny("llama", dtype=torch.float32), *out, saying="--torch_dtype")
    cli.refuses("average", a, b, "--output_dir", b, "--exist_ok", saying="never written to")
    cli.refuses("average", a, *out, saying="two checkpoints"), cli.refuses("average", a, b, saying="--output_dir")
    for weights in ([1], [1, -1], [1, "nan"]):
        cli.refuses("average", a, b, "--weights", *weights, *out, saying="--weights")
    edit_json(c / "config.json", rms_norm_eps=0.5)
    cli.refuses("average", a, b, c, *out, saying="norm_eps is 0.001")
    assert not (tmp_path / "out").exists()


def test_other_tokens_in_the_same_rows_are_warned_of(cli, models, tmp_path):
    a, b, _ = map(save_tokenizer, models("llama"))
    (b / "tokenizer.json").write_text((b / "tokenizer.json").read_text().replace('"w77"', '"<tool>"'))
    assert "in the place of 'w77'" in cli.ok("average", a, b, "--output_dir", tmp_path / "out").out


def test_integers_must_be_equal():
    stores = [TensorStore({"table": torch.tensor([1, last])}) for last in (2, 2, 3)]
    terms = [Term(store, 1, f"model {number}") for number, store in enumerate(stores)]
    assert Averaged(terms[:2], stores[0].tensors).read("table").tolist() == [1, 2]
    with pytest.raises(BridgeError, match="between model 0 and model 2"):
        Averaged(terms, stores[0].tensors).read("table")

"""`diff`, against plain torch."""

import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support.adapters import ATTENTION, save_adapter, with_adapter
from tests.support.models import edit_json, edit_tensors, read_tensors

UP = "model.layers.2.mlp.experts.10.up_proj.weight"


def expected_figures(old, new):
    old, new = old.double(), new.double()
    return {
        "relative_norm": ((new - old).norm() / old.norm()).item(),
        "largest_change": (new - old).abs().max().item(),
        "share_changed": (new != old).double().mean().item(),
        "values": old.numel(),
    }


def train(tensors):
    generator = torch.Generator().manual_seed(1)
    for name, tensor in tensors.items():
        if "layers.0." not in name:
            tensor += (torch.randn(tensor.shape, generator=generator) * (1 if name == UP else 0.004)).to(tensor.dtype)


@pytest.mark.parametrize("flags", [["--to_hf"], ["--to_mcore"], ["--to_mcore", "--torch_dtype", "float32"]])
def test_each_figure_is_torchs(cli, tiny, own, tmp_path, flags):
    base, tuned = tiny("qwen3_moe"), own("qwen3_moe")
    edit_tensors(tuned, train)
    cli.ok("convert", tuned, tmp_path / "saved", *flags)
    report, old, new = cli.ok("diff", base, tmp_path / "saved", "--json").json, read_tensors(base), read_tensors(tuned)
    assert set(report["config_keys"]) <= {"dtype", "torch_dtype"}
    assert report["tensors"].keys() == old.keys() and next(iter(report["tensors"])) == UP
    for name, figures in report["tensors"].items():
        assert figures == pytest.approx(expected_figures(old[name], new[name]), rel=1e-5)
    whole = (torch.cat([tensors[name].flatten() for name in old]) for tensors in (old, new))
    assert report["total"] == pytest.approx(expected_figures(*whole), rel=1e-5)
    norms = [figures["relative_norm"] for figures in report["tensors"].values()]
    assert norms == sorted(norms, reverse=True) and report["moved"] == sum(map(bool, norms)) < len(old)


def test_large_odd_and_extreme_tensors(cli, tmp_path):
    generator = torch.Generator().manual_seed(0)
    kinds = {
        "large": (3_000_001, 1, torch.bfloat16),
        "tiny": (50, 1e-30, torch.float32),
        "huge": (50, 1e30, torch.bfloat16),
    }
    kinds |= {"counts": (50, 100, torch.int64), "half": (9, 1, torch.float16), "fine": (9, 1, torch.float64)}
    old, new = (
        {
            name: (torch.randn(size, generator=generator) * scale).to(dtype)
            for name, (size, scale, dtype) in kinds.items()
        }
        for _ in range(2)
    )
    for name, tensors, zeros in (("a", old, torch.zeros(4)), ("b", new, torch.ones(4))):
        save_file(
            tensors | {"zeros": zeros, "empty": torch.ones(0), name: torch.ones(1)}, tmp_path / f"{name}.safetensors"
        )
    report = cli.ok("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--json").json
    for name in kinds:
        assert report["tensors"][name] == pytest.approx(expected_figures(old[name], new[name]), rel=1e-5, abs=0)
    assert next(iter(report["tensors"].items())) == (
        "zeros",
        {"relative_norm": None, "largest_change": 1, "share_changed": 1, "values": 4},
    )
    assert report["not_compared"] == {"a": "only in the first", "b": "only in the second"}


def test_new_tokens_and_the_configs(cli, tiny, own):
    grown = own("llama")

    def add_rows(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], torch.full((2, 32), torch.nan, dtype=torch.bfloat16)])

    edit_tensors(grown, add_rows)
    edit_json(grown / "config.json", vocab_size=205, rms_norm_eps=0.5, use_cache=False)
    told = cli.ok("diff", tiny("llama"), grown).out
    for phrase in (
        "None of the",
        "203 rows against 205",
        "use_cache: true against false",
        "norm_eps is 0.001",
        "(NaN)",
    ):
        assert phrase in told
    assert cli.ok("diff", tiny("llama"), grown, "--json").json["config_keys"]["vocab_size"] == {
        "first": 203,
        "second": 205,
    }


def test_an_adapter_stands_for_its_merge(cli, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=ATTENTION)
    report, name = cli.ok("diff", tiny("llama"), adapter, "--json").json, "model.layers.1.self_attn.k_proj.weight"
    merged = with_adapter(tiny("llama"), adapter).merge_and_unload().state_dict()[name]
    assert report["moved"] == 16
    assert report["tensors"][name] == pytest.approx(
        expected_figures(read_tensors(tiny("llama"))[name], merged), rel=1e-2
    )


def test_the_page_has_a_cell_for_each_layer_and_kind(cli, tiny, own, tmp_path):
    tuned = shutil.move(own("qwen3_moe"), tmp_path / "<script>")
    edit_tensors(tuned, lambda tensors: (train(tensors), tensors["model.norm.weight"][:1].fill_(torch.inf)))
    cli.ok("diff", tiny("qwen3_moe"), tuned, "--report", tmp_path / "page.html")
    page, old, new = (tmp_path / "page.html").read_text(), read_tensors(tiny("qwen3_moe")), read_tensors(tuned)
    experts = [name for name in old if re.fullmatch(r"model.layers.2.mlp.experts.\d+.up_proj.weight", name)]
    norm = expected_figures(*(torch.stack([own[name] for name in experts]) for own in (old, new)))["relative_norm"]
    assert f"experts.0.up_proj.weight and 11 more\nRelative norm: {norm:.2e}" in page and "<script>" not in page
    assert page.count('<td class="still"') == 12 and page.count('<td class="broken"') == 1
    cli.refuses("diff", tiny("qwen3_moe"), tuned, "--report", tuned / "config.json", saying="never written to")

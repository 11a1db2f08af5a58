"""Run with `pytest -m gpu`. They use every kind of parallelism that the machine's GPUs allow."""

import importlib.util

import pytest
import torch

from tests.support.torchrun import Cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

SIZES = {"one": {}, **{kind: {f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert")}}


@pytest.mark.parametrize("variant", ["qwen3", "granitemoe"])
def test_the_logits_check(cli, tiny, tmp_path, variant):
    cli.ok("convert", tiny(variant), tmp_path / "mcore", "--test_convert_precision")


@pytest.mark.parametrize("layout", SIZES)
@pytest.mark.parametrize("spec", ["local", "transformer_engine"])
def test_the_bridge(tiny, reference, tmp_path, monkeypatch, spec, layout):
    ranks = 1 if layout == "one" else 2
    if torch.cuda.device_count() < ranks or not (spec == "local" or importlib.util.find_spec(spec)):
        pytest.skip(f"needs {ranks} GPU(s) and the {spec} layer spec")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    options, cases = SIZES[layout] | {"transformer_impl": spec}, {}
    for variant in ("qwen3_moe", "granitemoe", *(() if layout == "expert" else ("qwen2",))):
        given = {"source": tiny(variant), "reference": reference(tiny(variant)), "options": options}
        cases[variant] = "matches_transformers", given | {"out": tmp_path / variant}
        cases[f"{variant}-stock"] = (
            "loads_a_conversion_with_the_stock_loader",
            given | {"out": tmp_path / f"{variant}-m"},
        )
    cases["training"] = (
        "is_never_stale",
        {"source": tiny("qwen3_moe"), "out": tmp_path / "trained", "options": options, "dtype": "bfloat16"},
    )
    run = Cases("live", ranks, cases, tmp_path)
    for name in cases:
        run.check(name)

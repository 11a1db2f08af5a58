"""Run with `pytest -m gpu`. They use every kind of parallelism that the machine's GPUs allow."""

import importlib.util

import pytest
import torch

from tests.support.cases import EP2, PP2, TP2, Case, Tiny, against_transformers, out

SIZES = {"one": {}, "tensor": TP2, "pipeline": PP2, "expert": EP2}


def bridge_cases(spec, layout):
    ranks, options = 1 if layout == "one" else 2, SIZES[layout] | {"transformer_impl": spec}
    trained = {"source": Tiny("qwen3_moe"), "out": out, "options": options, "dtype": "bfloat16"}
    cases = [Case("training", "live.is_never_stale", ranks, **trained)]
    for variant in ("qwen3_moe", "granitemoe", *(() if layout == "expert" else ("qwen2",))):
        given = ranks, variant, options
        cases.append(against_transformers(variant, *given))
        cases.append(against_transformers(f"{variant}-stock", *given, "live.loads_a_conversion_with_the_stock_loader"))
    lacking = torch.cuda.device_count() < ranks or not (spec == "local" or importlib.util.find_spec(spec))
    skip = pytest.mark.skipif(lacking, reason=f"needs {ranks} CUDA device(s) and the {spec} layer spec")
    return [pytest.param(case, marks=skip, id=f"{spec}-{layout}-{case.name}") for case in cases]


@pytest.mark.parametrize(
    "case",
    [case for spec in ("local", "transformer_engine") for layout in SIZES for case in bridge_cases(spec, layout)],
)
def test_the_bridge(launched, monkeypatch, case):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    launched(case)

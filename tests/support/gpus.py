"""A plugin that hides the GPUs from all but the GPU tests: the others start more ranks than a machine has GPUs."""

import os
import re
from itertools import compress, product

import pytest
from _pytest.mark.expression import Expression


def selects_only_gpu_tests(markexpr):
    """Whether `-m markexpr` leaves out each test without the `gpu` mark, whatever its other marks."""
    others = sorted(set(re.findall(r"\w+", markexpr)) - {"gpu", "and", "or", "not"})
    tests = (set(compress(others, has)) for has in product((False, True), repeat=len(others)))
    return "gpu" in markexpr and not any(Expression.compile(markexpr).evaluate(marks.__contains__) for marks in tests)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail without a CUDA device, rather than skip")


def pytest_configure(config):
    if not selects_only_gpu_tests(config.option.markexpr):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.option.require_gpu:
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} sees no CUDA device.")

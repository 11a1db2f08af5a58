"""A plugin that runs the tests which build certain models only under a megatron-core that has their modules."""

from importlib.metadata import version

import pytest

from tests.support.cases import Tiny
from tests.support.launches import cases_of
from tests.support.variants.largest import ONLY_IN_NEWER

IS_NEWER = tuple(map(int, version("megatron-core").split(".")[:2])) >= (0, 21)


def pytest_configure(config):
    config.addinivalue_line("markers", "newer: builds a model that needs megatron-core 0.21")


def builds_a_newer_model(item):
    variants = [case.model.variant for case in cases_of(item) if isinstance(case.model, Tiny)]
    if hasattr(item, "callspec") and (item.get_closest_marker("oracle") or "one_rank" in item.fixturenames):
        variants.append(str(item.callspec.params.get("variant")))
    return item.get_closest_marker("newer") or any(name.startswith(ONLY_IN_NEWER) for name in variants)


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    newer = set(filter(builds_a_newer_model, items))
    for item in newer:
        item.add_marker(pytest.mark.oracle)  # CI repeats those on 0.21.
        item.add_marker(pytest.mark.newer)
    if newer and not IS_NEWER:
        config.hook.pytest_deselected(items=list(newer))
        items[:] = [item for item in items if item not in newer]
